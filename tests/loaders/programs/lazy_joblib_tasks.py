"""Gives joblib a stream of arrays just too small for its files. Prints the most alive at once."""

import weakref

import joblib
import numpy as np

COUNT = 2000
alive, most = weakref.WeakValueDictionary(), 0


def last(array):
    return int(array[-1])


def tasks():
    global most
    for number in range(COUNT):
        alive[number] = array = np.full(900_000 // 8, number)
        most = max(most, len(alive))
        yield joblib.delayed(last)(array)


if __name__ == "__main__":
    assert joblib.Parallel(2)(tasks()) == list(range(COUNT))
    print(most)
