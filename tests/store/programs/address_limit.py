"""Uses a pool under a limit on address space, and then most of that space for itself."""

import multiprocessing
import resource
import sys

import numpy as np

from support import GIB, MIB, is_in_store


def limit():
    resource.setrlimit(resource.RLIMIT_AS, (2 * GIB, 2 * GIB))


if sys.argv[1] == "before":
    limit()
with multiprocessing.get_context("fork").Pool(1, limit) as pool:
    assert pool.apply(np.ones, [MIB]).sum() == MIB
    limit()
    burst = pool.map(np.ones, [8 * MIB] * 5)
    assert all(is_in_store(array.ctypes.data) and array.all() for array in burst)
    del burst
    print(len(np.empty(1400 * MIB, np.uint8)) // MIB)
