"""Stands for the reader's program."""

import multiprocessing

import numpy as np

if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        assert sum(batch.sum() for batch in pool.imap(np.ones, [1 << 17] * 8)) == 1 << 20
