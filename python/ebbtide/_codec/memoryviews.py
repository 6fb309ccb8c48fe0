"""`memoryview`, which pickle refuses."""

from __future__ import annotations

from typing import Any

from ebbtide._codec.packer import Packer


def reduce_memoryview(view: memoryview, packer: Packer) -> Any:
    # In a pipe's place, the program must get the pickler's own answer.
    if not packer.takes_arrays or packer.imitated_protocol is not None:
        return NotImplemented
    try:
        flat = view.cast("B") if view.c_contiguous else memoryview(view.tobytes())
        _memoryview(flat, view.format, view.shape)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"cannot store a memoryview of format {view.format!r:.40} and shape {view.shape}: "
            f"{error}. Store its bytes, or a NumPy array of it."
        ) from None
    return _memoryview, (packer.part(flat), view.format, view.shape)


def _memoryview(part: Any, item_format: Any, shape: Any) -> Any:
    flat = memoryview(part)
    return flat.cast(item_format) if len(shape) == 1 else flat.cast(item_format, shape)
