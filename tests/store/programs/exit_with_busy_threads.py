"""Exits slowly while daemon threads are inside the store."""

import ebbtide
import threading
import time

queue, store = ebbtide.Queue(), ebbtide.connect()


def produce():
    while True:
        store.put(bytes(1 << 21), name="busy")


for work in [queue.get, lambda: store.get("never", timeout=None), produce]:
    threading.Thread(target=work, daemon=True).start()


class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)


time.slow = SlowToGo()
time.sleep(0.1)
