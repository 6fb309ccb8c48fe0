"""Pickles for a pipe, in which arrays and tensors are replaced by tickets.

A plain `pickle.loads` reads the result, so only the sending side of a queue needs to know.
"""

from __future__ import annotations

import copyreg
import functools
import io
import multiprocessing
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ebbtide import _arrivals, _forks, _leaves, _native, _notices, _tensors
from ebbtide._errors import Error
from ebbtide._native import Buffer, Ref, Scope
from ebbtide._picklers import ForkingPickler

# Below this, bytes are quicker through the pipe.
SMALL_BYTES = 4096
# From this size a blob is an object of its own, so that it is freed on its own.
LARGE_BYTES = 64 * 1024

_STOCK_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers

# NumPy's flags. `broadcast_arrays` sets both, and reading `flags.writeable` then gives a warning.
_WRITABLE, _WARNS_ON_WRITE = 0x400, 1 << 31

# A store, and a ticket of that store.
_Ticket = tuple[tuple[int, bytes], bytes]
# Which blobs, and then a ticket for them, or their bytes.
_Shipment = tuple[list[int], bytes | list[bytes]]

# Memory from `Lane.reserve` that has not been sent, by address.
_reserved: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()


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
        self.whereabouts = scope.whereabouts
        # A tensor on an ordinary queue becomes shared memory, which a program may rely on.
        self.carries_tensors = carries_tensors
        # Whether there is a pipe behind the lane, for when the store is full or gone.
        self.falls_back = falls_back
        # Smaller arrays stay in the pickle.
        self.min_array_bytes = SMALL_BYTES
        # Whether receivers load its messages as an `Arrival`, which can be tried again.
        self.is_resumable = False

    def reserve(self, nbytes: int) -> Buffer | None:
        """Memory to build a batch in, which is then sent with no copy. `None` if there is none."""
        try:
            buffer = self.scope.reserve(nbytes)
        except Error:
            return None
        _reserved[buffer.address] = buffer
        return buffer


class Parcel:
    """One value on its way. `cancel` frees what it holds if it is not sent after all."""

    # Defaults, so that a message with nothing to carry costs no more than it does without us.
    _fallback: str | None = None
    _nbytes = 0
    _lineage = 0
    _taken: _leaves.Leaves | None = None

    def __init__(
        self, lane: Lane, protocol: int | None = None, timeout: float | None = 0.0
    ) -> None:
        self._lane = lane
        self._protocol = pickle.DEFAULT_PROTOCOL if protocol is None else protocol
        self._timeout = timeout
        self.tickets: list[_Ticket] = []

    def pack(self, value: object) -> memoryview:
        try:
            stream = self.pickle(value)
            if self._taken is not None:
                stream = self._wrap(stream, self._taken)
            if self._nbytes and self._lane.falls_back:
                _notices.count_batch(self._nbytes, self._fallback)
                if multiprocessing.parent_process() is not None:
                    _native.note_batch(self._nbytes)
            return stream
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        # A child that was forked meanwhile leaves them to its parent.
        while self.tickets and self._lineage == _forks.lineage:
            try:
                _native.redeem_ref(*self.tickets.pop())
            except Error:
                continue  # It ends with the lane anyway.

    def pickle(self, value: object) -> memoryview:
        if _native.is_built_in(value, _STOCK_REDUCERS):
            return memoryview(pickle.dumps(value, self._protocol))
        file = io.BytesIO()
        pickler = pickle.Pickler(file, self._protocol)
        reducers: dict[type, Any] = copyreg.dispatch_table | _STOCK_REDUCERS
        reducers[Ref] = self.reduce_ref
        # A program's own reducer for arrays stays in charge.
        reducers.setdefault(_leaves.array_type() or Ref, self.reduce_array)
        if self._lane.carries_tensors and (tensor := _tensors.tensor_type()):
            reductions = sys.modules.get("torch.multiprocessing.reductions")
            # So does its own reducer for tensors.
            if reducers.get(tensor) is getattr(reductions, "reduce_tensor", None):
                reducers[tensor] = self._reduce_tensor
            if not self._lane.falls_back:
                reducers[sys.modules["torch"].UntypedStorage] = _reduce_storage
        pickler.dispatch_table = reducers
        pickler.dump(value)
        return file.getbuffer()

    def reduce_ref(self, ref: Ref) -> _leaves.Reduced:
        return self._redemption(_native.redeem_ref, self._note(ref._issue(self._lane.scope)))

    def reduce_array(self, array: Any) -> Any:
        dtype, flags = array.dtype, array.flags
        is_plain = dtype.isbuiltin == 1 and dtype.kind in "biufc" and flags.c_contiguous
        is_writable = flags.num & (_WRITABLE | _WARNS_ON_WRITE) == _WRITABLE
        if is_plain and is_writable:
            if array.nbytes < self._lane.min_array_bytes:
                rebuild = _small_array if self._lane.falls_back else _aligned_array
                return rebuild, (array.tobytes(), dtype.char, array.shape)
            if ticket := self._send_plain(array):
                return self._redemption(_native.receive_plain, ticket)
        if self._protocol >= 5 and self._lane.falls_back and (axes := _kept_axes(array)):
            if dtype.kind not in "biufc":
                return array.__reduce_ex__(self._protocol)
            back = tuple(map(axes.index, range(array.ndim)))
            return type(array).transpose, (array.transpose(axes), back)
        if _leaves.has_flat_bytes(dtype):
            # In a pipe's place, an array must arrive as pickling would leave it. That swaps the
            # bytes of some foreign-endian arrays, and keeps some arrays read-only.
            is_unchanged = dtype.isnative and (is_writable or self._protocol < 5)
            if is_unchanged or not self._lane.falls_back or reserved_for(array) is not None:
                return self._found().take_array(array)
            if is_plain:
                return _read_only, (_Call(*self._found().take_array(array)),)
        return array.__reduce_ex__(self._protocol)

    def _send_plain(self, array: Any) -> _Ticket | None:
        """The short way for the commonest arrays. `None` leaves one to the general way."""
        if self._fallback is not None or reserved_for(array) is not None:
            return None
        try:
            ticket = self._lane.scope.send_plain(array, self._timeout)
        except Error as error:
            self._fall_back(error)
            return None
        if ticket is None:
            return None
        self._nbytes += array.nbytes
        return self._note((self._lane.whereabouts, ticket))

    def _redemption(self, function: Callable[..., Any], ticket: _Ticket) -> _leaves.Reduced:
        if self._lane.is_resumable:
            return _arrivals.redeem, (function, *ticket)
        return function, ticket

    def _note(self, ticket: _Ticket) -> _Ticket:
        if not self.tickets:
            self._lineage = _forks.lineage
        self.tickets.append(ticket)
        return ticket

    def _fall_back(self, error: Error) -> None:
        if not self._lane.falls_back:
            raise error
        self._fallback = str(error)

    def _reduce_tensor(self, tensor: Any) -> Any:
        if _tensors.is_plain(tensor) and not (tensor.requires_grad or tensor.is_shared()):
            return self._found().take_tensor(tensor)
        return _STOCK_REDUCERS[type(tensor)](tensor)

    def _found(self) -> _leaves.Leaves:
        if self._taken is None:
            self._taken = _leaves.Leaves()
        return self._taken

    def _wrap(self, stream: memoryview, leaves: _leaves.Leaves) -> memoryview:
        manifest, blobs = leaves.finish(), leaves.blobs
        sizes = [len(blob) if isinstance(blob, Buffer) else blob.nbytes for blob in blobs]
        shipments: list[_Shipment] = [
            ([number], self._send_in_place(blobs[number]) or self._send([blobs[number]]))
            for number, nbytes in enumerate(sizes)
            if nbytes >= LARGE_BYTES
        ]
        if small := [number for number, nbytes in enumerate(sizes) if nbytes < LARGE_BYTES]:
            parts = [blobs[number] for number in small]
            is_tiny = sum(sizes[number] for number in small) < SMALL_BYTES
            shipments.append((small, _inline(parts) if is_tiny else self._send(parts)))
        self._nbytes += sum(sizes)
        contents = self._lane.whereabouts, bytes(stream), manifest, shipments, self._fallback
        return memoryview(pickle.dumps(_Call(_open, contents), 5))

    def _send_in_place(self, blob: Any) -> bytes | None:
        buffer = reserved_for(blob)
        if buffer is None:
            return None
        _reserved.pop(buffer.address, None)
        ticket = self._lane.scope.send_in_place(buffer)
        if ticket is not None:
            self._note((self._lane.whereabouts, ticket))
        return ticket

    def _send(self, parts: list[Any]) -> bytes | list[bytes]:
        try:
            ticket = self._lane.scope.send(parts, self._timeout)
        except Error as error:
            self._fall_back(error)
            return _inline(parts)
        self._note((self._lane.whereabouts, ticket))
        return ticket


def dumps(lane: Lane, value: object, protocol: int | None = None) -> memoryview:
    """For a sender that never cancels. A pool's commonest messages need no parcel."""
    if _native.is_built_in(value, _STOCK_REDUCERS):
        return memoryview(pickle.dumps(value, protocol))
    return Parcel(lane, protocol).pack(value)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> _leaves.Reduced:
        return self._reduced


def _kept_axes(array: Any) -> list[int] | None:
    """The order in memory of a transposed array's axes, if pickle protocol 5 would keep it."""
    if array.ndim < 3 or array.flags.forc or not _numpy_keeps_axes():
        return None
    axes = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    return axes if array.transpose(axes).flags.c_contiguous else None


@functools.cache
def _numpy_keeps_axes() -> bool:
    """Older releases make such an array C-contiguous."""
    sample = sys.modules["numpy"].zeros((2, 2, 2)).transpose(1, 0, 2)
    return bool(pickle.loads(pickle.dumps(sample, 5)).strides == sample.strides)


def _reduce_storage(storage: Any) -> Any:
    """Copies the data of any other tensor too. torch's way needs /dev/shm and a live sender."""
    if storage.device.type != "cpu" or storage.is_shared():
        return _STOCK_REDUCERS[type(storage)](storage)
    torch = sys.modules["torch"]
    as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return _storage_of, (as_bytes,)


def _storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage()


def _inline(parts: list[Any]) -> list[bytes]:
    return [bytes(part) if isinstance(part, Buffer) else part.tobytes("A") for part in parts]


def _small_array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    """Quicker than NumPy's own pickle, which pays for our looking at each array."""
    return (_leaves.array_type() or __import__("numpy").ndarray)(shape, dtype, data).copy()


def _aligned_array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    """What our own queue delivers is aligned as any view is."""
    return __import__("numpy").ndarray(shape, dtype, Buffer.copy(data))


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _open(
    whereabouts: tuple[int, bytes],
    stream: bytes,
    manifest: _leaves.Manifest,
    shipments: list[_Shipment],
    fallback: str | None,
) -> Any:
    # Here rather than in each worker of each epoch, so that a user sees it once.
    if fallback is not None:
        _notices.warn_once(
            "fallback", f"sending arrays through the pipe, which is slower: {fallback}"
        )
    blobs: dict[int, Buffer] = {}
    for numbers, goods in shipments:
        buffers = (
            _arrivals.redeem(_native.receive, whereabouts, goods)
            if isinstance(goods, bytes)
            else map(Buffer.copy, goods)
        )
        blobs.update(zip(numbers, buffers, strict=True))
    return _leaves.load(stream, manifest, lambda number, _: blobs[number])


# On any other channel of multiprocessing, a ref travels under a ticket of the job's.
ForkingPickler.register(Ref, lambda ref: (_native.redeem_ref, ref._issue()))
