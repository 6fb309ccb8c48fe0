"""Sends arrays to a receiver that dawdles, and prints the store's peak in MiB."""

import multiprocessing
import sys
import time

import ebbtide
import numpy as np

from support import MIB

ARRAY_MIB = int(sys.argv[2])
COUNT = 24


def arrays():
    return (np.full(ARRAY_MIB * MIB, number, np.uint8) for number in range(COUNT))


def last(array):
    time.sleep(0.03)
    return int(array[-1])


def fill(queue):
    for array in arrays():
        queue.put(array)


def through(way):
    if way == "Pool":
        with multiprocessing.Pool(1) as pool:
            return list(pool.imap(last, arrays()))
    queue = getattr(multiprocessing, way)()
    multiprocessing.Process(target=fill, args=[queue]).start()
    return [last(queue.get()) for _ in range(COUNT)]


if __name__ == "__main__":
    assert through(sys.argv[1]) == list(range(COUNT))
    print(ebbtide.connect().stats()["peak_bytes"] // MIB)
