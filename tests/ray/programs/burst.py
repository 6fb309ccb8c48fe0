"""Puts 128 MiB on the Ray at an address, and keeps 16 MiB of it until its input ends."""

import sys

import numpy as np
import ray

local = {"object_store_memory": 256 << 20, "num_cpus": 0, "include_dashboard": False}
ray.init(sys.argv[1], **local if sys.argv[1] == "local" else {})
kept = [ray.get(ray.put(np.full(8 << 20, number, "u1"))) for number in range(16)][::8]
print("ready", flush=True)
sys.stdin.read()
assert [set(np.unique(view)) for view in kept] == [{0}, {8}]
