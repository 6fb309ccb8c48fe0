"""Prints whether arrays are born in the store: at first, after many unsent, after one sent."""

import ebbtide.numpy
import numpy as np
from support import is_in_store


def is_born_in_store():
    return is_in_store(np.empty(2 << 20, np.uint8).ctypes.data)


with ebbtide.numpy.allocator():
    seen = [is_born_in_store() for _ in range(200)]
    ebbtide.put(np.empty(2 << 20, np.uint8))
    print(seen[0], seen[-1], is_born_in_store())
    alive_at_exit = np.ones(8 << 20)
