"""`Store.get(pinned=True)`."""

from ebbtide._native import Buffer
from ebbtide.cuda import pinner


def pin_part(part: Buffer, writable: bool) -> Buffer:
    """Copy-on-write pages would change under their registration, so a writer gets a copy."""
    pinned = pinner.of_this_process().show(part, copy=writable)
    if pinned is not None:
        return pinned
    return part.writable() if writable else part
