"""Compares arrays from a pool and from joblib with what plain pickles make of them."""

import itertools
import multiprocessing
import pickle
import warnings
import joblib
import numpy as np


def arrays():
    for dtype, side, axes in itertools.product(
        ["f4", ">i4", "M8[s]", "U2"], [2, 30], itertools.permutations(range(3))
    ):
        whole = np.arange(side * 20 * 30).reshape(side, 20, 30).astype(dtype).transpose(axes)
        locked = whole.view()
        locked.flags.writeable = False
        yield from (whole, locked, whole[::-1], whole[:, ::2], whole[:, None])
    for rows in (1, 2):
        yield np.broadcast_arrays(np.arange(3000.0), np.ones((rows, 3000)))[0]


def describe(array):
    strides = [step for step, side in zip(array.strides, array.shape, strict=True) if side > 1]
    return array.dtype, array.shape, strides, array.flags.writeable, array.tobytes()


def echo(values):
    return values


warnings.simplefilter("error", FutureWarning)
sent = list(arrays())
for protocol in (4, 5):
    pickle.DEFAULT_PROTOCOL = protocol  # 5 is the default from Python 3.14.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        received = pool.apply(echo, [sent])
    expected = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(sent, protocol)), protocol))
    assert [*map(describe, received)] == [*map(describe, expected)]
[received] = joblib.Parallel(2)([joblib.delayed(echo)(sent)])
assert [*map(describe, received)] == [*map(describe, expected)]

[image] = joblib.Parallel(2)([joblib.delayed(echo)(np.ones((99, 99, 3)).transpose(2, 0, 1))])
while isinstance(image, np.ndarray):
    image = image.base
print(type(image).__module__)
