"""A value on its way through a queue."""

from __future__ import annotations

import copyreg
import multiprocessing
import pickle
from collections.abc import Mapping
from typing import Any

from ebbtide import _native
from ebbtide._codec import plain, table, views
from ebbtide._codec.packer import LARGE_BYTES, SMALL_BYTES, Packer, Reducer, same
from ebbtide._native import Ref
from ebbtide._process import roles
from ebbtide._transport.lane import Lane
from ebbtide._transport.picklers import ForkingPickler

# The table knows what these reducers do, and stands in for them.
_KNOWN_REDUCERS = ("torch.multiprocessing.reductions", "ebbtide.")
# Unpickling these takes any kind of buffer. Other classes get bytes, as they would from a pipe.
_EXPORTERS = ("numpy", "pyarrow")

_FORKING_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers
_ALL_REDUCERS = _FORKING_REDUCERS, copyreg.dispatch_table


class Message(Packer):
    """For one receiver, in place of multiprocessing's pickler."""

    imitates_torch_queues = sends_in_place = True
    # The pickler's own.
    reducers: Mapping[type, Any] = _FORKING_REDUCERS
    _last_known: object = None

    def reduce(self, value: Any, reducer: Reducer) -> Any:
        kind = type(value)
        own = self.reducers.get(kind) or copyreg.dispatch_table.get(kind)
        if own is not None and own is not self._last_known:
            # A program's own reducer stays in charge.
            if not str(getattr(own, "__module__", "")).startswith(_KNOWN_REDUCERS):
                return NotImplemented
            self._last_known = own
        return reducer(value, self)

    def reduce_ref(self, ref: Ref) -> Any:
        return same, (self.part(ref),)

    def takes_buffer(self, buffer: memoryview) -> bool:
        package = type(buffer.obj).__module__.partition(".")[0]
        return buffer.nbytes >= SMALL_BYTES and package in _EXPORTERS

    def make_pickler(self, file: Any, protocol: int, buffer_callback: Any) -> Any:
        pickler = table.Pickler(file, protocol, True, buffer_callback)
        pickler.dispatch_table = copyreg.dispatch_table | _FORKING_REDUCERS
        return pickler

    def split(self, value: object) -> list[Any]:
        return table.split(value, self, self.make_pickler)


class Parcel(Message):
    """For a lane, and the pipe behind it."""

    # torch's own copy to shared memory is not guarded either.
    guards_storages = False
    # Pickled code for the receiver's `loads`, if that is not pickle's.
    loads = b""

    def __init__(self, lane: Lane, protocol: int | None = None) -> None:
        Packer.__init__(self)
        self.lane = lane
        self.takes_tensors = lane.carries_tensors
        self.min_array_bytes = 0 if lane.keeps_pipe_empty else SMALL_BYTES
        self.imitated_protocol = pickle.DEFAULT_PROTOCOL if protocol is None else protocol

    def room(self, nbytes: int) -> Any:
        # What is reserved does not fill the pipe, so only where a loader bounds what is under way.
        is_worthwhile = self.takes_tensors and nbytes >= LARGE_BYTES
        return (is_worthwhile and self.lane.reserve(nbytes)) or bytearray(nbytes)

    def pack(self, value: object) -> bytes:
        return _send(self.lane, table.split(value, self, self.make_pickler), self.loads)


def _send(lane: Lane, parts: list[Any], loads: bytes = b"") -> bytes:
    """What goes down the pipe."""
    if len(parts) == 1 and type(parts[0]) is bytes:
        return parts[0]
    message, nbytes = _native.send(lane.scope(), lane.absence, parts, lane.keeps_pipe_empty, loads)
    lane.sent_bytes += nbytes
    if multiprocessing.parent_process() is not None:
        # Smaller batches leave the heap alone.
        _native.note_batch(nbytes, nbytes >= LARGE_BYTES and roles.is_worker())
    return message


def is_built_in(value: object) -> bool:
    """Whether a plain pickle will do, as for a pool's commonest messages."""
    return _native.count_plain_arrays(value, _ALL_REDUCERS) == 0


def dumps(lane: Lane, value: object, protocol: int | None = None) -> bytes:
    arrays = _native.count_plain_arrays(value, _ALL_REDUCERS)
    if arrays == 0:
        return pickle.dumps(value, protocol)
    if arrays is None or lane.keeps_pipe_empty:
        return Parcel(lane, protocol).pack(value)
    return _send(lane, plain.split(value))


# On any other channel of multiprocessing, a ref travels under a ticket of the job's.
ForkingPickler.register(Ref, views.ticketed_ref)
