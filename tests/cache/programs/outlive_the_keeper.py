"""Each epoch has a new worker, and the keeper is killed after the second.

Takes a cgroup and a start method.
"""

import json
import multiprocessing
import sys
from pathlib import Path

import ebbtide
from cgroups import Cgroup
from cache.sources import Samples, epoch
from support import KIB, PATIENCE, eventually, kill_keeper


def copies():
    return round(cgroup.shmem_bytes() / (200 * 256 * KIB))


def work(samples, results):
    results.send(epoch(samples))


if __name__ == "__main__":
    cgroup, context = Cgroup(Path(sys.argv[1])), multiprocessing.get_context(sys.argv[2])
    cgroup.enter()
    samples, hits = ebbtide.cached(Samples(200, 256 * KIB)), []
    ours, theirs = context.Pipe()
    for number in range(4):
        worker = context.Process(target=work, args=(samples, theirs))
        worker.start()
        hits.append(ours.recv())
        worker.join()
        if number == 1:
            kill_keeper(ebbtide.connect())
    eventually(lambda: copies() == 1, PATIENCE)
    print(json.dumps({"hits": hits, "copies": copies()}))
