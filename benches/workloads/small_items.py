"""Items too small to gain from shared memory; prints a checksum and batches/s."""

import argparse
import multiprocessing

import numpy as np

import common


def item(kind, i):
    return [np.full(8, i), np.full(2, i / 2)] if kind == "arrays" else i


def produce(queue, kind, count):
    for i in range(count):
        queue.put(item(kind, i))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["numbers", "arrays", "pool"])
    kind, count = parser.parse_args().kind, 40_000
    if kind == "pool":
        with multiprocessing.Pool(2) as pool:
            common.measure(kind, pool.imap(abs, range(count)), count)
    else:
        queue = multiprocessing.Queue(64)
        multiprocessing.Process(target=produce, args=(queue, kind, count)).start()
        common.measure(kind, (queue.get() for _ in range(count)), count)


if __name__ == "__main__":
    main()
