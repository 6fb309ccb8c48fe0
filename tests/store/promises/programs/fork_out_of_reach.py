"""Forks with a dead keeper and no descriptors, and writes on both sides."""

import os
import ebbtide
from patterns import is_pattern, pattern
from support import kill_keeper

store = ebbtide.connect(limit="64MiB")
queue = ebbtide.Queue(store=store)
queue.put(pattern(1, 1 << 20))
queue.put(pattern(2, 1 << 20))
first, second = queue.get(), queue.get()
draft = store.create(first.shape, first.dtype)
draft.array[:] = pattern(3, 1 << 20)
kill_keeper(store)
os.closerange(3, 1024)
until_written, written = os.pipe()
if os.fork() == 0:
    os.read(until_written, 1)
    is_intact = is_pattern(first, 1) and is_pattern(second, 2)
    is_intact &= is_pattern(draft.array, 3)
    second[:] = draft.array[:] = 0
    os._exit(not is_intact)
first[:] = 0
os.write(written, b"!")
assert os.wait()[1] == 0
assert is_pattern(second, 2) and is_pattern(draft.array, 3)
