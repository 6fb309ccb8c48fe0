"""A value as one run of bytes, which can be copied between nodes without being understood.

It pickles all that Ray can, and takes out arrays and tensors as a store does.
"""

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.cloudpickle import CloudPickler

from ebbtide import _native
from ebbtide._codec import table
from ebbtide._codec.packer import Packer
from ebbtide._errors import InvalidInput
from ebbtide._native import Draft

Bytes = NDArray[np.uint8]

_ALIGNMENT = 64

_loading: ContextVar[list[Any]] = ContextVar("handles")


class Handle:
    """Travels beside the bytes, as Ray's own refs do."""

    __slots__ = ()


class _ForRay(Packer):
    def __init__(self) -> None:
        super().__init__()
        self.handles: list[Any] = []


class _Pickler(CloudPickler):  # type: ignore[misc]
    packer: _ForRay

    def reducer_override(self, obj: Any) -> Any:
        # Ray would pin these for ever if they were pickled out of its sight.
        if isinstance(obj, ray.ObjectRef | ray.actor.ActorHandle | Handle):
            self.packer.handles.append(obj)
            return _handle, (len(self.packer.handles) - 1,)
        return CloudPickler.reducer_override(self, obj)


def _handle(number: int) -> Any:
    return _loading.get()[number]


def aligned_bytes(nbytes: int) -> Bytes:
    room = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + nbytes]


class Packed:
    """A pickled value whose large parts have not been copied yet."""

    def __init__(self, value: object) -> None:
        packer = _ForRay()
        self._parts = table.split(value, packer, table.with_table(_Pickler))
        if packer.refs:
            raise InvalidInput("an ebbtide.Ref is for one machine. Use ebbtide.ray.put for it too.")
        # Ray's own refs inside the value. They must travel beside the bytes.
        self.handles = packer.handles
        self.nbytes = _native.measure_parts(self._parts)

    def write(self, draft: Draft) -> None:
        draft._write_parts(self._parts)

    def __bytes__(self) -> bytes:
        return _native.join_parts(self._parts)


def unpack(read: Callable[[bool], Bytes], handles: list[Any], writable: bool) -> Any:
    """`read(writable)` gives the bytes: read-only, or this caller's own."""
    views = {writable: read(writable)}

    def part(start: int, end: int, must_be_writable: bool) -> Any:
        kind = writable or must_be_writable
        if kind not in views:
            views[kind] = read(kind)
        return views[kind][start:end].data

    stream, *buffers = (part(*entry) for entry in _native.index_parts(views[writable]))
    token = _loading.set(handles)
    try:
        return pickle.loads(stream, buffers=buffers)
    finally:
        _loading.reset(token)
