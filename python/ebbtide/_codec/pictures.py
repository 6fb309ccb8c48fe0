"""PIL's images, as they lie in memory. Their own pickle repacks each pixel, at both ends."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from ebbtide._codec.packer import LARGE_BYTES, Packer
from ebbtide._native import note_unpickling

_PIXEL_BYTES = {"RGB": 4, "RGBA": 4, "L": 1}


def reduce_image(image: Any, packer: Packer) -> Any:
    # A file's class has more to say.
    if not packer.takes_arrays or type(image) is not sys.modules["PIL.Image"].Image:
        return NotImplemented
    mode, (width, height) = image.mode, image.size
    if mode not in _PIXEL_BYTES or width * height < LARGE_BYTES // 4 or image.palette is not None:
        return NotImplemented
    if not _can_map():
        return NotImplemented
    pixels = packer.part(_pixels(image, packer.room(width * height * _PIXEL_BYTES[mode])))
    return _image, (mode, image.size, pixels), image.info, None, None, _set_info


def _over(pixels: Any, mode: str, size: tuple[int, int]) -> Any:
    """What `Image.frombuffer` does, which for RGB would copy instead."""
    core, stride = importlib.import_module("PIL.Image").core, size[0] * _PIXEL_BYTES[mode]
    return core.map_buffer(pixels, size, "raw", 0, (mode, stride, 1))


def _pixels(image: Any, room: Any) -> Any:
    image.load()
    _over(room, image.mode, image.size).paste(image.im, (0, 0, *image.size))
    return room


def _image(mode: str, size: tuple[int, int], pixels: Any) -> Any:
    note_unpickling(len(pixels))
    # A copy, since PIL takes an image over a buffer for read-only.
    return importlib.import_module("PIL.Image").Image()._new(_over(pixels, mode, size).copy())


def _set_info(image: Any, info: dict[Any, Any]) -> None:
    image.info = info


@functools.cache
def _can_map() -> bool:
    """Those calls are PIL's private ones."""
    sample = sys.modules["PIL.Image"].frombytes("RGB", (2, 2), bytes(range(12)))
    try:
        return bool(_image("RGB", (2, 2), _pixels(sample, bytearray(16))) == sample)
    except (AttributeError, TypeError, ValueError):
        return False
