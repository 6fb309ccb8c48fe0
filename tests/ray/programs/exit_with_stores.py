"""Usage: exit_with_stores.py ADDRESS. Prints its keepers, and exits without a shutdown."""

import os
import sys

import numpy
import ray

import ebbtide.ray

ray.init(sys.argv[1], log_to_driver=False)
try:
    ebbtide.ray.put(1)
except ebbtide.StoreGone as error:
    assert "init()" in str(error)
    ebbtide.ray.init()
ref = ebbtide.ray.put(numpy.ones(1 << 20))
print(*[node["default"]["keeper_pid"] for node in ebbtide.ray.stats().values()], flush=True)
os._exit(0)
