"""A pool whose workers, or whose store, get into the trouble named. Prints whether all arrived."""

import contextlib
import multiprocessing
import os
import resource
import sys

import ebbtide
import numpy as np

from support import MIB, PATIENCE, eventually, is_in_store, kill_keeper

TASKS = 6
trouble, method = sys.argv[1:]


def use_up_descriptors(spare):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for fd in taken[:spare]:
        os.close(fd)


def echo(array):
    return array + 1


def wait_for(event):
    event.wait()


def round_trip(pool):
    arrays = [np.full(MIB, number, np.uint8) for number in range(TASKS)]
    return pool.map_async(echo, arrays, chunksize=1)


def check(results):
    arrays = results.get(PATIENCE)
    assert [set(array) for array in map(np.unique, arrays)] == [{n + 1} for n in range(TASKS)]
    return all(is_in_store(array.ctypes.data) for array in arrays)


def main():
    context = multiprocessing.get_context(method)
    gate = context.Event()
    with context.Pool(1, wait_for, [gate], maxtasksperchild=2) as pool:
        results = round_trip(pool)
        if trouble == "killed":
            store = ebbtide.connect()
            assert eventually(lambda: store.stats()["live_bytes"] > TASKS * MIB, PATIENCE)
            kill_keeper(store)
        gate.set()
        check(results)
        if trouble == "killed":
            assert eventually(lambda: check(round_trip(pool)), PATIENCE)


if __name__ == "__main__":
    main()
    print("all arrived")
elif trouble == "few descriptors":
    # A spawned worker runs this before it unpickles its queues.
    import multiprocessing.pool
    import multiprocessing.synchronize

    use_up_descriptors(2)
