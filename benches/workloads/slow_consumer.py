"""A fast sender of 8 MiB arrays and a slow receiver; prints a checksum and batches/s.

Only the pipe holds the sender back, so the figure to watch is the peak of memory.
"""

import argparse
import multiprocessing
import time

import numpy as np

import common

STEP_SECONDS = 0.04


def arrays(count):
    return (np.full((8, 1 << 17), i, np.uint64) for i in range(count))


def consume(array):
    time.sleep(STEP_SECONDS)
    return array.sum(axis=1)


def through_a_pool(count):
    with multiprocessing.Pool(2) as pool:
        yield from pool.imap(consume, arrays(count))


def send(queue, count):
    for array in arrays(count):
        queue.put(array)


def through_a_queue(count):
    queue = multiprocessing.SimpleQueue()
    sender = multiprocessing.Process(target=send, args=(queue, count))
    sender.start()
    for _ in range(count):
        yield consume(queue.get())
    sender.join()


def main():
    ways = {"imap": through_a_pool, "queue": through_a_queue}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("api", choices=ways)
    parser.add_argument("--batches", type=int, default=100, help="at least 25")
    args = parser.parse_args()
    common.measure(f"slow {args.api}", ways[args.api](args.batches), args.batches)


if __name__ == "__main__":
    main()
