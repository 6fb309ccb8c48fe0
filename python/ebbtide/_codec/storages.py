"""torch's storages, which lie below every kind of tensor.

Each is pickled once, as a *cell*: a list that starts with its bytes, and after loading with the
storage itself. If tensors use less than half of it, only their ranges are sent, end to end, and the
cell also has a table of where those went.
"""

from __future__ import annotations

import _thread
import array
import bisect
import sys
from typing import Any

from ebbtide import _native
from ebbtide._codec import views
from ebbtide._codec.packer import Call, Packer
from ebbtide._native import Buffer, StorageRanges

ALIGNMENT = 64
# A storage that is no larger is sent whole.
WHOLE_BYTES = 4096


class Use:
    """The bytes of one storage that a pickle needs."""

    __slots__ = ("cell", "moves", "nbytes", "ranges", "storage")

    def __init__(self, storage: Any, nbytes: int, packer: Packer, is_whole: bool) -> None:
        self.storage, self.nbytes = storage, nbytes
        # `None` stands for all of it.
        self.ranges: list[tuple[int, int]] | None = None if is_whole else []
        self.cell: list[Any] = [packer.part(self)]
        if not is_whole:
            # Where each range started, and then how far each has moved.
            self.moves = array.array("q")
            self.cell.append(packer.part(self.moves))

    def settle(self, packer: Packer) -> StorageRanges | Buffer:
        ranges = whole = [(0, self.nbytes)]
        if self.ranges is not None:
            merged = _merge(self.ranges)
            if 2 * sum(end - start for start, end in merged) < self.nbytes:
                ranges = merged
        if len(self.cell) > 1:
            self.moves.extend(start for start, _ in ranges)
            placed = 0
            for start, end in ranges:
                self.moves.append(start - placed)
                placed += end - start
        if ranges is whole and packer.sends_in_place:
            buffer = buffer_of(self.storage)
            if buffer is not None and buffer.is_reserved and len(buffer) == self.nbytes:
                return buffer
        return ranges_of(self.storage, ranges, packer.guards_storages)


def _merge(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def ranges_of(storage: Any, ranges: list[tuple[int, int]], is_guarded: bool) -> StorageRanges:
    return StorageRanges(storage, storage.data_ptr(), ranges, is_guarded and _thread._count() > 0)


def buffer_of(storage: Any) -> Buffer | None:
    """The buffer that `storage_over` was given, unless sharing or resizing has moved the bytes."""
    buffer = getattr(storage, "_ebbtide_buffer", None)
    return buffer if type(buffer) is Buffer and buffer.address == storage.data_ptr() else None


def cell_for(storage: Any, nbytes: int, packer: Packer, used: tuple[int, int] | None) -> list[Any]:
    """`used` is a range that starts at a multiple of `ALIGNMENT`, or `None` for all of it."""
    key = storage._cdata
    if nbytes <= WHOLE_BYTES:
        if (small := packer.small_cells.get(key)) is None:
            # Too short a copy to need a guard.
            whole = StorageRanges(storage, 0, [(0, nbytes)], False)
            small = packer.small_cells[key] = [packer.part(whole)]
        return small
    use = packer.storages.get(key)
    if use is None:
        use = packer.storages[key] = Use(storage, nbytes, packer, used is None)
    if used is None:
        use.ranges = None
    elif use.ranges is not None:
        use.ranges.append(used)
    cell: list[Any] = use.cell
    return cell


def _whole_cell(storage: Any, packer: Packer) -> list[Any] | None:
    if storage.device.type != "cpu":
        return None
    if packer.refers_to_views:
        if (key := storage._cdata) not in packer.storages:
            buffer = buffer_of(storage)
            reference = buffer and _native.refer_to_view(buffer)
            reference = reference or packer.refer_to_storage(storage)
            packer.storages[key] = storage, reference and [Call(views.open_writable, *reference)]
        return packer.storages[key][1] or None
    if not packer.takes_tensors or (packer.imitates_torch_queues and storage.is_shared()):
        return None
    return cell_for(storage, storage.nbytes(), packer, None)


def reduce_untyped(storage: Any, packer: Packer) -> Any:
    cell = _whole_cell(storage, packer)
    return NotImplemented if cell is None else (load, (cell,))


def reduce_typed(typed: Any, packer: Packer) -> Any:
    is_exact = type(typed) is sys.modules["torch"].TypedStorage
    cell = _whole_cell(typed._untyped_storage, packer) if is_exact else None
    return NotImplemented if cell is None else (_load_typed, (cell, typed.dtype))


def load(cell: list[Any]) -> Any:
    if isinstance(cell[0], Buffer | memoryview):
        cell[0] = storage_over(cell[0])
    return cell[0]


def distance_moved(cell: list[Any], start: int) -> int:
    """How many bytes nearer to the storage's start the range at `start` now lies."""
    moves = memoryview(cell[1]).cast("B").cast("q")
    count = len(moves) // 2
    return moves[count + bisect.bisect_right(moves, start, 0, count) - 1]


def _load_typed(cell: list[Any], dtype: Any) -> Any:
    storage = load(cell)
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def storage_over(buffer: Any) -> Any:
    import torch

    if not len(buffer):
        return torch.UntypedStorage(0, device="cpu")
    return tensor_over(buffer, torch.uint8)[1]


def tensor_over(buffer: Any, dtype: Any) -> tuple[Any, Any]:
    """A flat tensor, and its storage."""
    tensor = sys.modules["torch"].frombuffer(buffer, dtype=dtype)
    storage = tensor.untyped_storage()
    # `share_memory_()` moves a storage's data, and NumPy arrays made before then still need it.
    storage._ebbtide_buffer = buffer
    return tensor, storage
