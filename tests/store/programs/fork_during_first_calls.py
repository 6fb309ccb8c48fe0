"""Forks again and again during another thread's first use of each call."""

import contextlib
import ebbtide
import numpy as np
import os
import signal
import sys
import threading


def use_everything():
    store = ebbtide.connect()
    queue = ebbtide.Queue()
    for value in [b"", [store.put(1)], np.ones(3), {"a": np.ones(1 << 14, ">f4")}]:
        store.get(store.put(value, name="name"), writable=True)
        queue.put(value)
        queue.get()
    for dtype in ["f4", ">f4"]:
        _ = store.create(3, dtype).array
    for mistake in [lambda: store.delete(""), lambda: store.create(1 << 50)]:
        with contextlib.suppress(ebbtide.Error):
            mistake()


ebbtide.connect()
sys.setswitchinterval(1e-6)
thread = threading.Thread(target=use_everything)
thread.start()
until_released, release = os.pipe()
children = []
while thread.is_alive() and len(children) < 100:
    children.append(os.fork())
    if children[-1] == 0:
        os.close(release)
        os.read(until_released, 1)
        signal.alarm(60)
        use_everything()
        os._exit(0)
os.close(release)
statuses = [os.waitpid(child, 0)[1] for child in children]
assert not any(statuses)
