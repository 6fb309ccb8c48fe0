"""A child that was forked with no descriptor to spare is no member, and still gets its messages."""

import contextlib
import multiprocessing
import os
import resource

import ebbtide
import numpy as np

from support import MIB, PATIENCE, eventually

store, queue = ebbtide.connect(), multiprocessing.SimpleQueue()
queue.put([np.full(MIB, 7, np.uint8), np.arange(2000)])
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
taken = []
with contextlib.suppress(OSError):
    while True:
        taken.append(os.dup(0))
if (child := os.fork()) == 0:
    large, small = queue.get()
    large += 1
    os._exit(0 if (large == 8).all() and (small == np.arange(2000)).all() else 1)
for fd in taken:
    os.close(fd)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(eventually(lambda: store.stats()["live_bytes"] < MIB, PATIENCE))
