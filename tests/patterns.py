"""Arrays that can be checked on their own, and work that would overwrite freed ones."""

import numpy as np

_STEP = np.uint64(0x9E3779B97F4A7C15)


def pattern(seed, nbytes):
    """Every word depends on the seed, the size and its own position."""
    words = np.arange(max(nbytes // 8, 2), dtype=np.uint64)
    words *= _STEP + np.uint64(2 * len(words))
    words += np.uint64(seed)
    return words


def is_pattern(array, seed=None):
    return np.array_equal(array, pattern(array[0] if seed is None else seed, array.nbytes))


def churn(store, *sizes):
    """Reuses whatever memory is free, and then gives it back to the kernel."""
    for nbytes in sizes:
        filler = np.full(nbytes, 0xEE, np.uint8)
        for _ in range(2):
            refs = [store.put(filler) for _ in range(8)]
            del refs
            store.trim()
