"""Sources whose samples can be checked, and that count how often they are asked."""

import collections

import numpy as np

from support import KIB


class Samples:
    def __init__(self, count, nbytes=64 * KIB):
        self.count, self.nbytes, self.loads = count, nbytes, collections.Counter()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if not 0 <= index < self.count:
            raise IndexError(index)
        self.loads[index] += 1
        return np.full(self.nbytes // 8, index)


def epoch(samples, seed=0):
    """Reads and checks all of them in a shuffled order, and returns how many were hits."""
    before = samples.cache_info().hits
    for index in np.random.default_rng(seed).permutation(len(samples)):
        sample = samples[index]
        assert sample.nbytes == samples.nbytes and (sample == index).all()
    return samples.cache_info().hits - before
