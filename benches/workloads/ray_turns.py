"""The work of `ray_tide.py`, a little for each line of input, so that two Rays can take turns.

A line has a count of objects, how many are alive at a time, and 1 to keep them for good.
"""

import sys

from ray_tide import rate, start_ray

start_ray(store_mib=4096)
print("ready", flush=True)
kept = []
for line in sys.stdin:
    count, window, keeps = map(int, line.split())
    objects_per_second, refs = rate(count, 16, window)
    kept += [refs] * keeps
    del refs
    print(objects_per_second, flush=True)
