"""Takes the arrays and tensors (the *leaves*) out of a value while it is pickled.

The pickle keeps only their numbers. Their bytes become *blobs*, and a *manifest* says how to
build each leaf from them. Finding leaves while pickling works inside any object.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from ebbtide import _tensors
from ebbtide._native import Buffer

if TYPE_CHECKING:
    import numpy as np

Reduced: TypeAlias = tuple[Any, ...]
# The blob's number, and then what the leaf's own kind needs.
ArrayEntry: TypeAlias = tuple[int, "np.dtype[Any]", tuple[int, ...], str]
Manifest: TypeAlias = tuple[list[ArrayEntry], list[_tensors.Entry]]

_loading: ContextVar[tuple[list[Any], list[Any]]] = ContextVar("leaves")


class Leaves:
    """The leaves found so far in one value."""

    __slots__ = ("_arrays", "_tensors", "blobs")

    def __init__(self) -> None:
        self.blobs: list[Any] = []
        self._arrays: list[ArrayEntry] = []
        self._tensors: list[Any] = []

    def take_array(self, array: np.ndarray[Any, Any]) -> Reduced:
        order = "F" if array.flags.fnc else "C"
        self._arrays.append((len(self.blobs), array.dtype, array.shape, order))
        self.blobs.append(array)
        return _array, (len(self._arrays) - 1,)

    def take_tensor(self, tensor: Any) -> Reduced:
        self._tensors.append(tensor)
        return _tensor, (len(self._tensors) - 1,)

    def finish(self) -> Manifest:
        """Completes `blobs`. Tensors come last, since only now is it known which overlap."""
        return self._arrays, _tensors.lay_out(self._tensors, self.blobs) if self._tensors else []


def has_flat_bytes(dtype: np.dtype[Any]) -> bool:
    """Whether an array's bytes are all that there is to it."""
    return not dtype.hasobject and dtype.itemsize > 0 and getattr(type(dtype), "_legacy", True)


def array_type() -> type | None:
    """`numpy.ndarray`, if the program has imported NumPy."""
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def load(
    stream: bytes | Buffer,
    manifest: Manifest,
    blob: Callable[[int, bool], Any],
    buffers: Sequence[Any] | None = None,
) -> Any:
    """Unpickles `stream`. `blob(number, must_be_writable)` gives each blob's buffer."""
    array_entries, tensor_entries = manifest
    arrays = []
    if array_entries:
        from numpy import ndarray

        arrays = [
            ndarray(shape, dtype, blob(number, False), 0, None, order)  # type: ignore[arg-type]
            for number, dtype, shape, order in array_entries
        ]
    tensors = _tensors.build(tensor_entries, blob) if tensor_entries else []
    token = _loading.set((arrays, tensors))
    try:
        return pickle.loads(stream, buffers=buffers)
    finally:
        _loading.reset(token)


def _array(number: int) -> Any:
    return _loading.get()[0][number]


def _tensor(number: int) -> Any:
    return _loading.get()[1][number]
