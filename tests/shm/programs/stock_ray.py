"""Ray keeps its store in memory, and an actor answers in the driver's SharedMemory."""

import os
import sys
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import ray


@ray.remote
class Answerer:
    def answer(self, name, array):
        memory = SharedMemory(name)
        memory.buf[-1] = memory.buf[0] + array[-1]
        return Path("/proc/self/maps").read_text()


ray.init("local", num_cpus=1, object_store_memory=300 << 20, include_dashboard=False)
memory = SharedMemory(create=True, size=100 << 20)
memory.buf[0] = 3
array = ray.put(np.full(100 << 20, 4, np.uint8))
actor_maps = ray.get(Answerer.remote().answer.remote(memory.name, array))
assert memory.buf[-1] == 7
assert "/memfd:plasma" in actor_maps and "libjemalloc" not in actor_maps
(raylet,) = (p.parent for p in Path("/proc").glob("*/comm") if p.read_text() == "raylet\n")
assert "libjemalloc" in (raylet / "maps").read_text()
memory.unlink()

if "--ray" in sys.argv:
    store = next(path for path in raylet.glob("fd/*") if "plasma" in os.path.realpath(path))
    del array
    deadline = time.monotonic() + 60
    while store.stat().st_blocks * 512 > 32 << 20:
        assert time.monotonic() < deadline
        time.sleep(0.1)
print("right")
