"""Usage: once_full.py TRIM. Fills an old Ray, trims it, and prints /dev/shm before and after."""

import runpy
import shutil
import subprocess
import sys
import time

import numpy
import ray
from ray._private.internal_api import node_stats

assert ray.__version__ == "2.9.3"
ray.init(
    num_cpus=0, object_store_memory=256 << 20, include_dashboard=False, _node_ip_address="127.0.0.1"
)
node, trim_node = ray.nodes()[0], runpy.run_path(sys.argv[1])["trim_node"]


def stats():
    return node_stats(node["NodeManagerAddress"], node["NodeManagerPort"], False).store_stats


views = []
for n in range(63):
    # Ray would spill if it fell far behind in learning that only the views are left.
    while n % 8 == 0 and stats().object_store_bytes_primary_copy > 32 << 20:
        time.sleep(0.01)
    views.append(ray.get(ray.put(numpy.full(4 << 20, n, "u1"))))
views = views[::16]
# At once, while Ray still counts much of what was dropped.
report = trim_node(node, True)
assert report["outcome"] == "checked" and report["live_bytes"] < 17 << 20, report
before = shutil.disk_usage("/dev/shm").used
subprocess.run([sys.executable, sys.argv[1]], check=True)
assert stats().spilled_bytes_total == 0
assert all((view == 16 * n).all() for n, view in enumerate(views))
print(before, shutil.disk_usage("/dev/shm").used)
