"""Grain's workers: batches are stacked in the store, in place of a file in /dev/shm each."""

import math
import sys
from typing import Any

import numpy as np

from ebbtide._codec.arrays import has_flat_bytes, reserved_memory
from ebbtide._codec.packer import LARGE_BYTES
from ebbtide._process.notices import note_partial
from ebbtide._transport.lane import open_lanes
from ebbtide.adapters._patching import find, partly
from ebbtide.adapters.grain import measuring, pickler, threads

_PACKAGE = "grain._src.python"
_SHARED = f"{_PACKAGE}.ipc.shared_memory_array"
# This stacks batches straight into shared memory.
_BATCHER = f"{_PACKAGE}.dataset.transformations.batch"


def _empty(shape: Any, dtype: Any) -> np.ndarray[Any, Any] | None:
    """An array that the worker's queue will carry. `None` if it has no lane."""
    lanes = open_lanes()
    if not lanes:
        return None
    # Grain keeps even small arrays out of its pipe, and its shutdown counts on that not filling.
    for lane in lanes:
        lane.keeps_pipe_empty = True
    dtype = np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    # Only what is reserved keeps a foreign byte order, as Grain's own arrays do.
    wants_store = has_flat_bytes(dtype) and (nbytes >= LARGE_BYTES or not dtype.isnative)
    buffer: Any = lanes[0].reserve(nbytes) if wants_store else None
    return np.empty(shape, dtype) if buffer is None else np.ndarray(shape, dtype, buffer)


class _StandIn:
    """Grain's `shared_memory_array` module, as its batching code sees it.

    The real class is public, and stays as it is for programs that use it directly.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules[_SHARED], name)

    def SharedMemoryArray(self, shape: Any, dtype: Any = float) -> Any:
        array = _empty(shape, dtype)
        return sys.modules[_SHARED].SharedMemoryArray(shape, dtype) if array is None else array


def _quieten_shutdown(iterator: Any) -> None:
    """An iterator left mid-epoch is closed after Grain's modules have been emptied, and fails."""
    stock_del, is_finalizing = getattr(iterator, "__del__", None), sys.is_finalizing
    symptoms = AttributeError, TypeError

    def __del__(self: Any) -> None:
        try:
            stock_del(self)  # type: ignore[misc]
        except symptoms:
            if not is_finalizing():
                raise

    if stock_del is not None:
        iterator.__del__ = __del__


def patch_grain() -> None:
    iterator = find("grain", "DatasetIterator").DatasetIterator
    shared = find(_SHARED, "SharedMemoryArray", "_copy_leaf_to_shm")
    batcher = find(_BATCHER)
    stock_copy = shared._copy_leaf_to_shm

    def copy_leaf(leaf: Any, min_size: int = 0) -> Any:
        if not isinstance(leaf, np.ndarray) or isinstance(leaf, shared.SharedMemoryArray):
            return stock_copy(leaf, min_size)
        is_copied_by_grain = leaf.flags.c_contiguous and not leaf.dtype.hasobject and leaf.size > 0
        if not is_copied_by_grain or leaf.nbytes < min_size or reserved_memory(leaf):
            return leaf
        # Copied now, as Grain does: the queue pickles later, when the source may have changed.
        snapshot = _empty(leaf.shape, leaf.dtype)
        if snapshot is None:
            return stock_copy(leaf, min_size)
        np.copyto(snapshot, leaf, casting="no")
        return snapshot

    shared._copy_leaf_to_shm = copy_leaf
    _quieten_shutdown(iterator)
    pickler.patch(sys.modules.get(f"{_PACKAGE}.dataset.transformations.process_prefetch"))
    threads.patch(sys.modules.get(f"{_PACKAGE}.dataset.transformations.prefetch"))
    if getattr(batcher, "shared_memory_array", None) is shared:
        batcher.shared_memory_array = _StandIn()
    else:
        is_old = getattr(sys.modules["grain"], "__version__", "") == "0.2.16"
        note_partial("grain", "batches are copied into the store, not built there", is_known=is_old)
    partly("grain", "its loaders are not measured", measuring.patch)
