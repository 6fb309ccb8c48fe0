"""After a restart, the owner of a queue sends and lets go of it before its child has read."""

import gc
import multiprocessing
import time

import numpy as np

import ebbtide
from support import MIB, PATIENCE, eventually, kill_keeper


def receive(queue, gate):
    gate.wait()
    print(int(queue.get().sum()) // MIB)


queue, gate = multiprocessing.SimpleQueue(), multiprocessing.Event()
child = multiprocessing.Process(target=receive, args=(queue, gate))
child.start()
kill_keeper(ebbtide.connect())
queue.put(np.full(MIB, 7, np.uint8))
assert eventually(lambda: ebbtide.connect().stats()["live_bytes"] > MIB, PATIENCE)
del queue
gc.collect()
# Longer than the keeper itself holds a new scope.
time.sleep(3)
gate.set()
child.join()
