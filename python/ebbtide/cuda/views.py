"""`Store.get(pinned=True)`."""

from ebbtide._native import Buffer
from ebbtide.cuda import pinner


def pin_part(part: Buffer, writable: bool) -> Buffer | memoryview:
    """Copy-on-write pages would change under their registration, so a writer gets a copy."""
    pinned = pinner.of_this_process().show(part, copy=writable)
    if pinned is None:
        return part.writable() if writable else part
    # A reader gets a copy too, on a device that cannot register read-only memory.
    return pinned if writable or memoryview(pinned).readonly else memoryview(pinned).toreadonly()
