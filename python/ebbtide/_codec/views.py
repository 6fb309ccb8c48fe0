"""What a dataset holds of a store reaches a starting worker by reference.

Only the picklers that start workers do this. Any other pickle of a view has its bytes.
"""

from __future__ import annotations

from typing import Any

from ebbtide import _native
from ebbtide._codec.packer import LARGE_BYTES, Packer
from ebbtide._native import Buffer, Ref, Scope


class ByReference(Packer):
    """Makes no parts, so its pickle stands alone."""

    takes_arrays = takes_tensors = False
    refers_to_views = True

    def reduce_ref(self, ref: Ref) -> Any:
        return ticketed_ref(ref)


def ticketed_ref(ref: Ref) -> tuple[Any, ...]:
    """Keeps the object alive on the way, for as long as the job lasts."""
    return _native.redeem_ref, ref._issue()


def reduce_array(array: Any, scope: Scope | None = None, min_bytes: int = LARGE_BYTES) -> Any:
    base = array.base if array.nbytes >= min_bytes else None
    while isinstance(base, type(array)):
        base = base.base
    if not isinstance(base, Buffer) or not (reference := _native.refer_to_view(base, scope)):
        return NotImplemented
    geometry = array.shape, array.dtype, array.ctypes.data - base.address, array.strides
    return _load_array, (reference, array.flags.writeable, *geometry)


def open_writable(*reference: Any) -> Buffer:
    return _native.open_view(*reference).writable()


def _load_array(reference: Any, is_writable: bool, shape: Any, dtype: Any, *place: Any) -> Any:
    from numpy import ndarray

    buffer: Any = (open_writable if is_writable else _native.open_view)(*reference)
    return ndarray(shape, dtype, buffer, *place)
