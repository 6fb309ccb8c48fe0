"""A short cut past the table, for values that `count_plain_arrays` accepts."""

from __future__ import annotations

import functools
import pickle
import sys
from typing import Any

from ebbtide._codec.packer import SMALL_BYTES
from ebbtide._codec.table import PROTOCOL, Chunks
from ebbtide._native import describe_small_array, small_array


def _reduce(array: Any) -> Any:
    if small := describe_small_array(array, SMALL_BYTES):
        return small_array, small
    dtype = array.dtype
    # Another thread may have put any array into the value since it was looked at.
    if dtype.kind not in "biufc" or not dtype.isnative or not array.flags.c_contiguous:
        return array.__reduce_ex__(4)
    return type(array), (array.shape, dtype.char, pickle.PickleBuffer(array))


@functools.cache
def _pickler() -> Any:
    reducers = {sys.modules["numpy"].ndarray: _reduce}
    return type("Pickler", (pickle.Pickler,), {"dispatch_table": reducers})


def split(value: object) -> list[Any]:
    """As `table.split` gives it."""
    chunks = Chunks()
    parts: list[Any] = [chunks]
    _pickler()(chunks, PROTOCOL, True, lambda part: parts.append(part.raw().obj)).dump(value)
    if len(chunks) == 1:
        parts[0] = chunks[0]
    return parts
