"""Reads 8 MiB results about as fast as a pipe would bring them, and prints the store's peak in MiB.

With `late`, it reads none until the workers have ended.
"""

import concurrent.futures
import multiprocessing
import sys
import time

import ebbtide
import numpy as np

from support import MIB

RESULT = np.zeros(8 * MIB, np.uint8)


def work(number):
    RESULT[-1] = number
    return RESULT


def fresh(number):
    return np.full(8 * MIB, number, np.uint8)


def results(way, count, is_late):
    if way.startswith("generator"):
        import joblib

        yield from joblib.Parallel(2, return_as=way)(map(joblib.delayed(fresh), range(count)))
    elif way == "executor":
        with concurrent.futures.ProcessPoolExecutor(2) as executor:
            mapped = executor.map(work, range(count))
            if is_late:
                executor.shutdown()
            yield from mapped
    else:
        with multiprocessing.Pool(2) as pool:
            mapped = getattr(pool, way)(work, range(count))
            if is_late:
                pool.close()
                pool.join()
            yield from mapped


if __name__ == "__main__":
    is_late = "late" in sys.argv
    count, numbers = 16 if is_late else 100, []
    for result in results(sys.argv[1], count, is_late):
        numbers.append(int(result[-1]))
        time.sleep(0.014)
    assert sorted(numbers) == list(range(count))
    print(ebbtide.connect().stats()["peak_bytes"] // MIB)
