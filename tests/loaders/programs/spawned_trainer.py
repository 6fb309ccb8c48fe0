"""Prints how many arenas eight threads get in spawned trainers that have used Grain's."""

import ctypes
import multiprocessing
import os
import tempfile
import threading

import grain
import numpy as np


def count_arenas():
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    with tempfile.TemporaryFile() as file:
        stream = ctypes.c_void_p(libc.fdopen(os.dup(file.fileno()), b"w"))
        libc.malloc_info(0, stream)
        libc.fclose(stream)
        file.seek(0)
        return file.read().count(b"<heap ")


def allocate(barrier):
    kept = np.ones(1000)
    barrier.wait()
    return kept


def train():
    list(grain.MapDataset.range(4).to_iter_dataset(grain.ReadOptions(1, 1)))
    barrier = threading.Barrier(8)
    threads = [threading.Thread(target=allocate, args=[barrier]) for _ in range(8)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    print(count_arenas(), flush=True)


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    with context.Pool(1) as sweep:
        sweep.apply(train)
    context.Process(target=train).start()
