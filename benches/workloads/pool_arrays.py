"""A process pool returning float32 arrays; prints a checksum and batches/s."""

import argparse
import collections
import concurrent.futures
import multiprocessing

import numpy as np

import common

ROW = np.random.default_rng(0).random(4096, np.float32)  # 16 KiB


def work(i, rows):
    return ROW + np.arange(i, i + rows, dtype=np.float32)[:, None]


def results(submit, count):
    """Yields results in order, with at most four tasks outstanding."""
    pending = collections.deque()
    for i in range(count):
        pending.append(submit(i))
        if len(pending) == 4:
            yield pending.popleft()()
    while pending:
        yield pending.popleft()()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("api", choices=["pool", "executor"])
    parser.add_argument("--kib", type=int, default=32_768, help="size of each result")
    parser.add_argument("--batches", type=int, default=50, help="at least 25")
    args = parser.parse_args()

    rows, label = args.kib // 16, f"{args.api} {args.kib}KiB"
    is_pool = args.api == "pool"
    pool = multiprocessing.Pool(2) if is_pool else concurrent.futures.ProcessPoolExecutor(2)

    def submit(i):
        if is_pool:
            return pool.apply_async(work, (i, rows)).get
        return pool.submit(work, i, rows).result

    with pool:
        common.measure(label, results(submit, args.batches), args.batches)


if __name__ == "__main__":
    main()
