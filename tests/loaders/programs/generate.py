"""Seeded batches of awkward shapes."""

import collections
import dataclasses
import random
from typing import Any

import numpy as np

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    payload: Any
    note: str


class Bag(collections.UserDict):
    """A mapping that is no dict, as Hugging Face's batches are."""


# Around each size at which the transport changes its route.
SHAPES = [(), (0,), (3, 0), (5,), (31, 33), (64, 64), (4, 65, 67), (130, 131), (3, 200, 210)]
NUMPY_DTYPES = ["f4", "f8", "f2", "i8", "u1", "?", "c8", ">i4", "M8[ms]", "U3", "i2,f4", "q"]


def array(rng):
    shape, dtype = rng.choice(SHAPES), np.dtype(rng.choice(NUMPY_DTYPES))
    numbers = np.random.default_rng(rng.getrandbits(32)).integers(0, 100, shape)
    value = np.asarray(numbers).astype(dtype)
    twist = rng.randrange(8)
    if twist == 0:
        value = np.asfortranarray(value)
    elif twist == 1 and value.ndim:
        value = value[..., ::2]
    elif twist == 2 and value.ndim:
        value = value[::-1]
    elif twist == 3:
        value.flags.writeable = False
    elif twist == 4 and value.size < 100:
        value = value.astype(object)
    return [value, value] if twist == 5 else value


def tensor(rng):
    import torch

    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    value = torch.randint(100, rng.choice(SHAPES), generator=generator).to(rng.choice(dtypes))
    twist = rng.randrange(10) if value.ndim else 9
    if twist == 0:
        return value.transpose(0, -1)
    if twist == 1:
        return [value[..., :-1], value[..., 1:], value]
    if twist == 2:
        return list(value.unbind())[:4]
    if twist == 3:
        return value.expand(2, *value.shape)
    if twist == 4:
        return [value[-1:], value[-2:]]
    if twist == 5 and value.numel():
        return [value, value.view(torch.uint8)]
    return [value, value] if twist == 6 else value


def batch(seed, makers):
    rng = random.Random(seed)

    def build(depth):
        shape = rng.randrange(7) if depth < 2 else 6
        if shape == 6 and depth:
            return rng.choice(makers)(rng) if rng.random() < 0.9 else rng.choice([None, "text", 7])
        items = [build(depth + 1) for _ in range(rng.randint(2, 3))]
        named = {f"k{9 - i}": item for i, item in enumerate(items)}
        return [
            items,
            tuple(items),
            named,
            Pair(*items[:2]),
            Record(items, "x"),
            Bag(named),
            items,
        ][shape]

    return build(0)
