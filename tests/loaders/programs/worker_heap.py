"""Usage: worker_heap.py WHERE REST_SECONDS. Prints a worker's faults per batch, and its heap."""

import concurrent.futures
import ctypes
import json
import multiprocessing
import os
import resource
import sys
import weakref
from pathlib import Path
import numpy as np
import support


def samples():
    return [np.ones(60_000) for _ in range(160)]


lasting = concurrent.futures.ThreadPoolExecutor(1)


def batch():
    if sys.argv[1] == "thread":
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            made = threads.submit(samples).result()
    elif sys.argv[1] == "lasting thread":
        made = lasting.submit(samples).result()
    else:
        made = samples()
    return np.stack(made[:80]), os.getpid(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def take_and_drop(pool):
    """The pool's own thread may hold a batch for a moment, and the next would need a new block."""
    array, *figures = pool.apply(batch)
    still_held = weakref.ref(array)
    del array
    assert support.eventually(lambda: still_held() is None, support.PATIENCE)
    return figures


def heap_bytes(pid):
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024


PR_SET_THP_DISABLE = 41  # So that one fault is one small page.
ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    at_start = heap_bytes(pool.apply(os.getpid))
    pids, faults = zip(*(take_and_drop(pool) for _ in range(12)), strict=True)
    busy = heap_bytes(pids[0]) - at_start
    support.eventually(lambda: heap_bytes(pids[0]) - at_start < 8 << 20, int(sys.argv[2]))
    print(json.dumps([(faults[-1] - faults[-5]) / 4, busy, heap_bytes(pids[0]) - at_start]))
