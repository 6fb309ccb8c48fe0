"""Forks while another thread is halfway through importing ebbtide."""

import os
import signal
import sys
import threading
import time

is_halfway = threading.Event()


class Slow:
    def find_spec(name, *_):
        if name == "ebbtide._store.queue":
            is_halfway.set()


def dawdle(event, arguments):
    if event == "exec" and is_halfway.is_set():
        time.sleep(0.01)


sys.meta_path.insert(0, Slow)
sys.addaudithook(dawdle)
threading.Thread(target=__import__, args=["ebbtide"]).start()
is_halfway.wait()
if os.fork() == 0:
    signal.alarm(30)
    import ebbtide

    os._exit(ebbtide.get(ebbtide.put(0)))
print(os.wait()[1])
