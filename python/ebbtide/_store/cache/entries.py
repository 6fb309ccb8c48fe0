"""A value as the parts of an entry, and back as a value that is its caller's own."""

from __future__ import annotations

import array
import operator
import pickle
import sys
import weakref
from collections.abc import Callable
from itertools import starmap
from typing import Any

from ebbtide._codec import pictures, table
from ebbtide._codec.packer import Packer, Reducer
from ebbtide._native import Buffer, Ref, copy_part

# An entry with such a part shares its memory with no other.
_MAPPED_FROM_BYTES = 2 << 20


class _Caching(Packer):
    def __init__(self) -> None:
        super().__init__()
        # Parts that are only read while they are unpickled, and so need no copy.
        self.only_read: list[bytes] = []

    def reduce_ref(self, ref: Ref) -> Any:
        raise pickle.PicklingError("it refers to an object in a store, which an entry cannot keep")

    def reduce(self, value: Any, reducer: Reducer) -> Any:
        """The table's way with a picture is quicker to send, but takes a third more room."""
        if (
            reducer is not pictures.reduce_image
            or type(value) is not sys.modules["PIL.Image"].Image
        ):
            return reducer(value, self)
        if value.palette is not None or 0 in value.size:
            return NotImplemented
        self.only_read.append(pixels := value.tobytes())
        return _picture, (value.mode, value.size, value.info, self.part(pixels))


def _picture(mode: str, size: tuple[int, int], info: dict[Any, Any], pixels: Buffer) -> Any:
    from PIL import Image

    picture = Image.new(mode, size, None)
    picture.frombytes(pixels)  # type: ignore[arg-type]
    picture.info = info
    return picture


def pack(value: object) -> list[Any]:
    """The codec's parts, and last the numbers of those that are only read."""
    packer = _Caching()
    parts = table.split(value, packer)
    read = {*map(id, packer.only_read)}
    return [*parts, array.array("I", [n for n, part in enumerate(parts) if id(part) in read])]


def unpack(parts: list[Buffer], own: Callable[[Buffer], Buffer] = copy_part) -> Any:
    """`own` gives a part's bytes as memory that may be written."""
    read = {*memoryview(parts.pop()).cast("I")}
    buffers = [part if n in read else own(part) for n, part in enumerate(parts[1:], 1)]
    return pickle.loads(parts[0], buffers=buffers)


class Loan:
    """Large parts mapped copy-on-write, for a transform that reads them and makes something new.

    That saves copying a whole volume to crop a patch. But a mapping keeps its entry from going
    back, and writing it costs more than a copy.
    """

    def __init__(self) -> None:
        self._parts: list[tuple[Buffer, Buffer]] = []

    def own(self, part: Buffer) -> Buffer:
        if len(part) < _MAPPED_FROM_BYTES:
            return copy_part(part)
        self._parts.append((part, mapped := part.writable()))
        return mapped

    def end(self) -> bool:
        """Returns whether it was worth it: nothing has kept the parts, or written much of them."""
        was_written = any(starmap(_is_mostly_changed, self._parts))
        mapped = [weakref.ref(mapped) for _, mapped in self._parts]
        self._parts.clear()
        return not was_written and all(part() is None for part in mapped)


def _is_mostly_changed(part: Buffer, mapped: Buffer) -> bool:
    # Odd, so that it meets each byte of a number in turn.
    step = len(part) // 64 | 1
    before, after = memoryview(part)[::step], memoryview(mapped)[::step]
    return 4 * sum(map(operator.ne, before, after)) > len(before)
