"""Both sides sum a result that the parent has written to. Then prints the peak, in MiB."""

import ebbtide.numpy
import multiprocessing
import numpy as np


def work():
    global kept
    with ebbtide.numpy.allocator():
        kept = np.ones(32 << 20, np.uint8)
    return kept


def total():
    return int(kept.sum())


with multiprocessing.get_context("fork").Pool(1) as pool:
    result = pool.apply(work)
    result += 1
    print(pool.apply(total) >> 20, result.sum() >> 20)
    print(ebbtide.connect().stats()["peak_bytes"] >> 20)
