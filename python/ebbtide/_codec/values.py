"""Values other than plain arrays and bytes, as the parts of a stored object."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from ebbtide._codec import arrays, table
from ebbtide._codec.packer import Packer
from ebbtide._errors import InvalidInput
from ebbtide._native import Ref, Store

if TYPE_CHECKING:
    import numpy as np


class Storing(Packer):
    """For `Store.put`."""

    def __init__(self, store: Store, timeout: float | None) -> None:
        super().__init__()
        self.store, self.timeout = store, timeout


def pack(value: object, store: Store, timeout: float | None) -> tuple[list[Any], list[Ref]]:
    """The parts to store, and the refs inside the value."""
    packer = Storing(store, timeout)
    return table.split(value, packer), packer.refs


def describe_array(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Checks and normalises the arguments of `Store.create`."""
    import numpy as np

    dtype = np.dtype(dtype)
    sides = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if not arrays.has_flat_bytes(dtype):
        raise InvalidInput(f"cannot build an array of dtype {dtype!s:.200} in place. Use put().")
    sides, dtype = sides + dtype.shape, dtype.base
    try:
        np.empty([min(side, 0) for side in sides], np.uint8)
    except ValueError as error:
        raise InvalidInput(f"no array can have the shape {sides!s:.200}: {error}") from None
    # NumPy's own bound, which an empty side does not lift.
    if math.prod(filter(None, sides)) * dtype.itemsize >= 2**63:
        raise InvalidInput(f"no array can have the shape {sides!s:.200}")
    return sides, dtype


def pack_empty_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """The pickle of an array whose one part will be built in place."""
    import numpy as np

    return table.split(np.broadcast_to(np.empty((), dtype), shape), Packer())[0]
