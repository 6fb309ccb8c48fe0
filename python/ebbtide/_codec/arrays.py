"""NumPy's arrays, and their subclasses."""

from __future__ import annotations

import functools
import pickle
import sys
from typing import TYPE_CHECKING, Any

from ebbtide._codec import views
from ebbtide._codec.packer import Call, Packer
from ebbtide._native import Buffer, describe_small_array, small_array

if TYPE_CHECKING:
    import numpy as np

# NumPy's flags. `broadcast_arrays` sets both, and reading `flags.writeable` then gives a warning.
_C_ORDER, _WRITABLE, _WARNS_ON_WRITE = 0x1, 0x400, 1 << 31
_USUAL = _C_ORDER | _WRITABLE
_LOOKED_AT = _USUAL | _WARNS_ON_WRITE
# The type numbers of its own booleans, integers, floats and complex numbers.
_NUMBERS = frozenset({*range(17), 23})
_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")


def has_flat_bytes(dtype: np.dtype[Any]) -> bool:
    """Whether an array's bytes are all that there is to it."""
    return not dtype.hasobject and dtype.itemsize > 0 and getattr(type(dtype), "_legacy", True)


def is_number(dtype: np.dtype[Any]) -> bool:
    """Whether its character says all about a dtype. One that was unpickled is not built in."""
    if dtype.isbuiltin != 1 and (not dtype.isnative or dtype.metadata or dtype.fields):
        return False
    return dtype.num in _NUMBERS


def reserved_memory(array: Any) -> Buffer | None:
    """The memory from `Lane.reserve` that an array covers exactly."""
    base = array.base
    if type(base) is Buffer and base.is_reserved and len(base) == array.nbytes:
        return base if array.flags.c_contiguous else None
    return None


def reduce_array(array: Any, packer: Packer) -> Any:
    ndarray = sys.modules["numpy"].ndarray
    if type(array) is not ndarray:
        return _reduce_subclass(array, packer, ndarray)
    if not packer.takes_arrays:
        return views.reduce_array(array) if packer.refers_to_views else NotImplemented
    if small := describe_small_array(array, packer.min_array_bytes):
        return small_array, small
    dtype, flags = array.dtype, array.flags
    bits, is_plain = flags.num, is_number(dtype)
    if is_plain and bits & _LOOKED_AT == _USUAL:
        return ndarray, (array.shape, dtype.char, _part(array, packer))
    is_writable = bits & (_WRITABLE | _WARNS_ON_WRITE) == _WRITABLE
    protocol = packer.imitated_protocol
    if protocol is None:
        return _take(array, packer) if has_flat_bytes(dtype) else NotImplemented
    if protocol >= 5 and (axes := _kept_axes(array)):
        if dtype.kind not in "biufc":
            return array.__reduce_ex__(protocol)
        back = tuple(map(axes.index, range(array.ndim)))
        return ndarray.transpose, (array.transpose(axes), back)
    if has_flat_bytes(dtype):
        # Pickling swaps the bytes of some foreign-endian arrays, and keeps some arrays read-only.
        if (dtype.isnative and (is_writable or protocol < 5)) or reserved_memory(array):
            return _take(array, packer)
        if is_plain and flags.c_contiguous:
            return _read_only, (Call(ndarray, *_take(array, packer)[1]),)
    return array.__reduce_ex__(protocol)


def _part(array: Any, packer: Packer) -> pickle.PickleBuffer:
    is_view = packer.sends_in_place and array.base is not None
    return packer.part((is_view and reserved_memory(array)) or array)


def _take(array: Any, packer: Packer) -> tuple[Any, ...]:
    order = "F" if array.flags.fnc else "C"
    return type(array), (array.shape, array.dtype, _part(array, packer), 0, None, order)


def _is_taken(array: Any, packer: Packer) -> bool:
    """Of a subclass, which pickling always leaves writable, and in the machine's byte order."""
    dtype = array.dtype
    is_kept = dtype.isnative or packer.imitated_protocol is None
    is_large = array.nbytes >= packer.min_array_bytes
    return bool(packer.takes_arrays and is_large and is_kept and has_flat_bytes(dtype))


def _reduce_subclass(array: Any, packer: Packer, ndarray: Any) -> Any:
    kind = type(array)
    # One that pickles itself has its bytes in the pickle, which is a part too.
    is_stock = all(getattr(kind, name) is getattr(ndarray, name) for name in _PICKLING)
    if not (is_stock and _is_taken(array, packer)):
        return NotImplemented
    # Built as unpickling builds it, without passing through the subclass's `__new__`.
    return _subclass, (kind, *_take(ndarray.view(array, ndarray), packer)[1])


def reduce_masked(array: Any, packer: Packer) -> Any:
    numpy = sys.modules["numpy"]
    is_stock = type(array) is numpy.ma.MaskedArray and array._baseclass is numpy.ndarray
    if not (is_stock and array.dtype.names is None and _is_taken(array, packer)):
        return NotImplemented
    data = numpy.ndarray.view(array, numpy.ndarray)
    mask = numpy.asarray(numpy.ma.getmaskarray(array), order="F" if data.flags.fnc else "C")
    halves = (Call(numpy.ndarray, *_take(half, packer)[1]) for half in (data, mask))
    return _masked, (*halves, array._fill_value)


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


def _ndarray() -> Any:
    return getattr(sys.modules.get("numpy"), "ndarray", None) or __import__("numpy").ndarray


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _subclass(kind: type, *arguments: Any) -> Any:
    return _ndarray().__new__(kind, *arguments)


def _masked(data: Any, mask: Any, fill_value: Any) -> Any:
    from numpy.ma import MaskedArray

    array: Any = MaskedArray(data, mask)
    array.fill_value = fill_value
    return array
