"""Sends payload by the routes that its arguments name, as in `queue=9 pipe=1`, in MiB."""

import multiprocessing
import sys
import threading
from multiprocessing import shared_memory

import numpy as np

MIB = 1 << 20


def by_queue(value):
    queue = multiprocessing.Queue()
    queue.put(value)
    queue.get()


def queue():
    by_queue(np.ones(MIB, np.uint8))


def small():
    for _ in range(MIB // 2048):
        by_queue((np.ones(1024, np.uint8), "x" * 1024))


def pipe():
    ours, theirs = multiprocessing.Pipe()
    threading.Thread(target=theirs.send, args=[bytes(MIB)]).start()
    ours.recv()


def segment():
    shared_memory.SharedMemory(create=True, size=MIB).unlink()


def tensor():
    import torch.multiprocessing

    by_queue(torch.ones(MIB, dtype=torch.uint8))


def shared_tensor():
    import torch.multiprocessing

    by_queue(torch.ones(MIB, dtype=torch.uint8).share_memory_())


def memmap():
    import joblib

    task = joblib.delayed(len)(np.ones(MIB, np.uint8))
    joblib.Parallel(2, max_nbytes=1024, mmap_mode="c")([task])


def dates():
    import joblib

    joblib.Parallel(2, max_nbytes=1024)([joblib.delayed(len)(np.zeros(MIB // 8, "M8[s]"))])


def pause():
    input()


def forks():
    child = multiprocessing.get_context("fork").Process(target=queue)
    child.start()
    child.join()


if __name__ == "__main__":
    for route, count in (argument.split("=") for argument in sys.argv[1:]):
        for _ in range(int(count)):
            globals()[route]()
