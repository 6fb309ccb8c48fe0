"""Pickles for a pipe, in which arrays and tensors are replaced by tickets.

A plain `pickle.loads` reads the result, so only the sending side of a queue needs to know.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ebbtide import _leaves, _native, _tensors
from ebbtide._errors import Error
from ebbtide._native import Buffer, Ref, Scope

# Below this an array is quicker through the pipe.
SMALL_BYTES = 4096
# From this size a blob is an object of its own, so that it is freed on its own.
LARGE_BYTES = 64 * 1024

# Memory from `Lane.reserve` that has not been sent, by address.
_reserved: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        # Raising here, under `-W error`, would make a feeder thread drop its item.
        try:
            warnings.warn(f"ebbtide: {message}", RuntimeWarning, stacklevel=2)
        except RuntimeWarning as warning:
            warnings.showwarning(warning, RuntimeWarning, __file__, 0)


def _warn_of_fallback(error: Error) -> None:
    warn_once("fallback", f"sending arrays through the pipe instead, which is slower: {error}")


def reserved_for(blob: Any) -> Buffer | None:
    """The unsent memory from `Lane.reserve` that an array or a buffer covers exactly."""
    if isinstance(blob, Buffer):
        buffer = _reserved.get(blob.address)
        return buffer if buffer is not None and len(buffer) == len(blob) else None
    base = blob.base
    if not isinstance(base, Buffer) or len(base) != blob.nbytes or not blob.flags.c_contiguous:
        return None
    return _reserved.get(base.address)


class Lane:
    """The way through the store for one queue. What is never received ends with the lane."""

    def __init__(self, scope: Scope, *, carries_tensors: bool, falls_back: bool = True) -> None:
        self.scope = scope
        # A tensor on an ordinary queue becomes shared memory, which a program may rely on.
        self.carries_tensors = carries_tensors
        # Whether there is a pipe behind the lane, for when the store is full or gone.
        self.falls_back = falls_back
        self.whereabouts = scope.whereabouts

    def reserve(self, nbytes: int) -> Buffer | None:
        """Memory to build a batch in, which is then sent with no copy."""
        try:
            buffer = self.scope.reserve(nbytes)
        except Error as error:
            _warn_of_fallback(error)
            return None
        _reserved[buffer.address] = buffer
        return buffer


class Parcel:
    """One value on its way. `cancel` frees what it holds if it is not sent after all."""

    def __init__(
        self, lane: Lane, protocol: int | None = None, timeout: float | None = 0.0
    ) -> None:
        self._lane = lane
        self._protocol = pickle.DEFAULT_PROTOCOL if protocol is None else protocol
        self._timeout = timeout
        self._leaves = _leaves.Leaves()
        self._tickets: list[tuple[Any, bytes]] = []

    def pack(self, value: object) -> memoryview:
        try:
            stream = self._pickle(value)
            if not self._leaves:
                return stream
            manifest = self._leaves.finish()
            shipments = self._ship(self._leaves.blobs)
            call = _Call(_open, self._lane.whereabouts, bytes(stream), manifest, shipments)
            return memoryview(pickle.dumps(call, 5))
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        while self._tickets:
            try:
                _native.redeem_ref(*self._tickets.pop())
            except Error:
                continue  # It ends with the lane anyway.

    def _pickle(self, value: object) -> memoryview:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, self._protocol)
        reducers: dict[type, Any] = {**copyreg.dispatch_table, **_STOCK_REDUCERS}
        reducers[Ref] = self._reduce_ref
        # A program's own reducer for arrays stays in charge.
        reducers.setdefault(_leaves.array_type() or Ref, self._reduce_array)
        if self._lane.carries_tensors and (tensor := _tensors.tensor_type()):
            reducers[tensor] = self._reduce_tensor
        pickler.dispatch_table = reducers
        pickler.dump(value)
        return file.getbuffer()

    def _reduce_ref(self, ref: Ref) -> _leaves.Reduced:
        self._tickets.append(ref._issue(self._lane.scope))
        return _native.redeem_ref, self._tickets[-1]

    def _reduce_array(self, array: Any) -> Any:
        dtype = array.dtype
        # Unpickling turns an array to native byte order, and a drop-in must do the same.
        is_worthwhile = array.nbytes >= SMALL_BYTES and dtype.isnative
        is_wanted = is_worthwhile or not self._lane.falls_back or reserved_for(array) is not None
        if is_wanted and _leaves.has_flat_bytes(dtype):
            return self._leaves.take_array(array)
        return array.__reduce_ex__(self._protocol)

    def _reduce_tensor(self, tensor: Any) -> Any:
        if _tensors.is_plain(tensor) and not (tensor.requires_grad or tensor.is_shared()):
            return self._leaves.take_tensor(tensor)
        return _STOCK_REDUCERS[type(tensor)](tensor)

    def _ship(self, blobs: list[Any]) -> list[_Shipment]:
        shipments, small, small_bytes = [], [], 0
        for number, blob in enumerate(blobs):
            nbytes = len(blob) if isinstance(blob, Buffer) else blob.nbytes
            if nbytes >= LARGE_BYTES:
                shipments.append(([number], self._send_in_place(blob) or self._send([blob])))
            else:
                small.append(number)
                small_bytes += nbytes
        if small:
            parts = [blobs[number] for number in small]
            shipments.append(
                (small, self._send(parts) if small_bytes >= SMALL_BYTES else _inline(parts))
            )
        return shipments

    def _send_in_place(self, blob: Any) -> bytes | None:
        buffer = reserved_for(blob)
        if buffer is None:
            return None
        _reserved.pop(buffer.address, None)
        ticket = self._lane.scope.send_in_place(buffer)
        if ticket is not None:
            self._tickets.append((self._lane.whereabouts, ticket))
        return ticket

    def _send(self, parts: list[Any]) -> bytes | list[bytes]:
        try:
            ticket = self._lane.scope.send(parts, self._timeout)
        except Error as error:
            if not self._lane.falls_back:
                raise
            _warn_of_fallback(error)
            return _inline(parts)
        self._tickets.append((self._lane.whereabouts, ticket))
        return ticket


# Which blobs, and then a ticket for them, or their bytes.
_Shipment = tuple[list[int], bytes | list[bytes]]

_STOCK_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


def _inline(parts: list[Any]) -> list[bytes]:
    return [bytes(part) if isinstance(part, Buffer) else part.tobytes("A") for part in parts]


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> _leaves.Reduced:
        return self._reduced


def _open(
    whereabouts: tuple[int, bytes],
    stream: bytes,
    manifest: _leaves.Manifest,
    shipments: list[_Shipment],
) -> Any:
    blobs: dict[int, Buffer] = {}
    for numbers, goods in shipments:
        buffers = (
            _native.receive(whereabouts, goods)
            if isinstance(goods, bytes)
            else map(Buffer.copy, goods)
        )
        blobs.update(zip(numbers, buffers, strict=True))
    return _leaves.load(stream, manifest, lambda number, _: blobs[number])


# On any other channel of multiprocessing, a ref travels under a ticket of the job's.
ForkingPickler.register(Ref, lambda ref: (_native.redeem_ref, ref._issue()))
