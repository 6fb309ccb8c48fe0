"""`Store.get(pinned=True)`."""

from typing import Any

from ebbtide import _values
from ebbtide._native import Buffer
from ebbtide.cuda import pinner


def _expose(part: Buffer, writable: bool) -> Buffer:
    """Copy-on-write pages would change under their registration, so a writer gets a copy."""
    pinned = pinner.of_this_process().show(part, copy=writable)
    if pinned is not None:
        return pinned
    return part.writable() if writable else part


def pin_plain(value: Any, writable: bool) -> Any:
    if isinstance(value, bytes):
        return value
    order = "F" if value.flags.fnc else "C"
    return type(value)(value.shape, value.dtype, _expose(value.base, writable), 0, None, order)


def unpack_pinned(parts: list[Buffer], writable: bool) -> Any:
    return _values.unpack(parts, writable, _expose)
