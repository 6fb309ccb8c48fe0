"""Grain's workers: batches are stacked in the store, in place of a file in /dev/shm each."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from ebbtide._leaves import has_flat_bytes
from ebbtide._transport import LARGE_BYTES, reserved_for
from ebbtide.adapters import _lanes, require


def _empty(shape: Any, dtype: Any) -> np.ndarray[Any, Any] | None:
    """An array that the worker's queue will carry. `None` if it has no lane."""
    lane = _lanes.any_lane()
    if lane is None:
        return None
    dtype = np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    # Only what is reserved keeps a foreign byte order, as Grain's own arrays do.
    wants_store = has_flat_bytes(dtype) and (nbytes >= LARGE_BYTES or not dtype.isnative)
    buffer: Any = lane.reserve(nbytes) if wants_store else None
    return np.empty(shape, dtype) if buffer is None else np.ndarray(shape, dtype, buffer)


class _StandIn:
    """Grain's `shared_memory_array` module, as its batching code sees it."""

    def __init__(self, stock: ModuleType) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def SharedMemoryArray(self, shape: Any, dtype: Any = float) -> Any:
        array = _empty(shape, dtype)
        return self._stock.SharedMemoryArray(shape, dtype) if array is None else array

    def __reduce__(self) -> tuple[Any, ...]:
        # Grain sends local functions to its workers by value, with the globals that they use.
        return _stand_in_for, (self._stock.__name__,)


def _stand_in_for(name: str) -> _StandIn:
    return _StandIn(__import__(name, fromlist=["_"]))


def patch_batching(module: ModuleType) -> None:
    """The class itself is public, and stays as it is for programs that use it directly."""
    require(module, "shared_memory_array")
    require(module.shared_memory_array, "SharedMemoryArray", "_copy_leaf_to_shm")
    module.shared_memory_array = _StandIn(module.shared_memory_array)  # type: ignore[attr-defined]


def patch_prefetch(module: ModuleType) -> None:
    require(module, "shared_memory_array")
    shared = module.shared_memory_array
    require(shared, "SharedMemoryArray", "_copy_leaf_to_shm")
    stock_copy: Callable[..., Any] = shared._copy_leaf_to_shm

    def copy_leaf(leaf: Any, min_size: int = 0) -> Any:
        if not isinstance(leaf, np.ndarray) or isinstance(leaf, shared.SharedMemoryArray):
            return stock_copy(leaf, min_size)
        is_copied_by_grain = leaf.flags.c_contiguous and not leaf.dtype.hasobject and leaf.size > 0
        if not is_copied_by_grain or leaf.nbytes < min_size or reserved_for(leaf) is not None:
            return leaf
        # Copied now, as Grain does: the queue pickles later, when the source may have changed.
        snapshot = _empty(leaf.shape, leaf.dtype)
        if snapshot is None:
            return stock_copy(leaf, min_size)
        np.copyto(snapshot, leaf, casting="no")
        return snapshot

    shared._copy_leaf_to_shm = copy_leaf
