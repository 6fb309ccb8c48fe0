"""Each epoch has a new worker, and the keeper is killed after the second. Takes a cgroup."""

import json
import multiprocessing
import sys
from pathlib import Path

import ebbtide
from cgroups import Cgroup
from cache.sources import Samples, epoch
from support import KIB, PATIENCE, eventually, kill_keeper

cgroup = Cgroup(Path(sys.argv[1]))
cgroup.enter()
samples, hits = ebbtide.cached(Samples(200, 256 * KIB)), []


def work():
    return epoch(samples)


for number in range(4):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        hits.append(pool.apply(work))
    if number == 1:
        kill_keeper(ebbtide.connect())


def copies():
    return round(cgroup.shmem_bytes() / (200 * 256 * KIB))


eventually(lambda: copies() == 1, PATIENCE)
print(json.dumps({"hits": hits, "copies": copies()}))
