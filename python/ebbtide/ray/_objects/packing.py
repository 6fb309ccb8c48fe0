"""A value as one run of bytes, which can be copied between nodes without being understood.

The run is an index's length, the index, and then the parts, each aligned. It pickles all that Ray
can, and takes out arrays and tensors as a store does.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.cloudpickle import CloudPickler

from ebbtide import _leaves, _values
from ebbtide._errors import InvalidInput
from ebbtide._native import Draft

Bytes = NDArray[np.uint8]

_ALIGNMENT = 64
_LENGTH_BYTES = 8
_PADDING = np.zeros(_ALIGNMENT, np.uint8)

_loading: ContextVar[list[Any]] = ContextVar("handles")


class Handle:
    """Travels beside the bytes, as Ray's own refs do."""

    __slots__ = ()


class _Pickler(_values._Pickler, CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, buffers)
        self.handles: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        # Ray would pin these for ever if they were pickled out of its sight.
        if isinstance(obj, ray.ObjectRef | ray.actor.ActorHandle | Handle):
            self.handles.append(obj)
            return _handle, (len(self.handles) - 1,)
        reduced = _values._Pickler.reducer_override(self, obj)
        return CloudPickler.reducer_override(self, obj) if reduced is NotImplemented else reduced


def _handle(number: int) -> Any:
    return _loading.get()[number]


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def aligned_bytes(nbytes: int) -> Bytes:
    room = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + nbytes]


class Packed:
    """A pickled value whose large parts have not been copied yet."""

    def __init__(self, value: object) -> None:
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        pickler = _Pickler(file, buffers)
        pickler.dump(value)
        if pickler.refs:
            raise InvalidInput("an ebbtide.Ref is for one machine. Use ebbtide.ray.put for it too.")
        manifest, blobs = pickler.leaves.finish(), pickler.leaves.blobs
        # Ray's own refs inside the value. They must travel beside the bytes.
        self.handles = pickler.handles
        self._parts = [
            part if isinstance(part, np.ndarray) else np.frombuffer(part, np.uint8)
            for part in (*blobs, *(buffer.raw() for buffer in buffers), file.getbuffer())
        ]
        self._index = pickle.dumps((manifest, len(blobs), [part.nbytes for part in self._parts]))
        self.nbytes = _aligned(_LENGTH_BYTES + len(self._index))
        self.nbytes += sum(_aligned(part.nbytes) for part in self._parts)

    def write(self, draft: Draft) -> None:
        start = 0
        for piece in self._pieces():
            draft._write(start, piece)
            start += piece.nbytes

    def __bytes__(self) -> bytes:
        return b"".join(piece.tobytes("A") for piece in self._pieces())

    def _pieces(self) -> Iterator[NDArray[Any]]:
        head = len(self._index).to_bytes(_LENGTH_BYTES, "little") + self._index
        for part in (np.frombuffer(head, np.uint8), *self._parts):
            yield part
            yield _PADDING[: -part.nbytes % _ALIGNMENT]


def unpack(read: Callable[[bool], Bytes], handles: list[Any], writable: bool) -> Any:
    """`read(writable)` gives the bytes: read-only, or this caller's own."""
    views = {writable: read(writable)}
    data = views[writable]
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].data, "little")
    manifest, blob_count, sizes = pickle.loads(data[_LENGTH_BYTES:end].data)
    spans = []
    for size in sizes:
        start = _aligned(end)
        spans.append(slice(start, end := start + size))

    def part(number: int, must_be_writable: bool) -> Any:
        kind = writable or must_be_writable
        if kind not in views:
            views[kind] = read(kind)
        return views[kind][spans[number]].data

    *buffers, stream = (part(number, False) for number in range(blob_count, len(sizes)))
    token = _loading.set(handles)
    try:
        return _leaves.load(stream, manifest, part, buffers)
    finally:
        _loading.reset(token)
