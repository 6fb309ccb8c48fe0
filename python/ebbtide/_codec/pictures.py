"""PIL's images, as they lie in memory. Their own pickle repacks each pixel, at both ends."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ebbtide._codec.packer import LARGE_BYTES, Packer
from ebbtide._native import note_unpickling

# For each mode, the raw mode that is a plain copy.
_RAW_MODES = {"RGB": "RGBX", "RGBA": "RGBA", "L": "L"}


def reduce_image(image: Any, packer: Packer) -> Any:
    # A file's class has more to say.
    if not packer.takes_arrays or type(image) is not sys.modules["PIL.Image"].Image:
        return NotImplemented
    mode, (width, height) = image.mode, image.size
    if mode not in _RAW_MODES or width * height < LARGE_BYTES // 4 or image.palette is not None:
        return NotImplemented
    pixels = packer.part(packer.staged(image.tobytes("raw", _RAW_MODES[mode])))
    return _image, (mode, image.size, pixels), image.info, None, None, _set_info


def _image(mode: str, size: tuple[int, int], pixels: Any) -> Any:
    note_unpickling(len(pixels))
    image = importlib.import_module("PIL.Image").new(mode, size, None)
    image.frombytes(pixels, "raw", _RAW_MODES[mode])
    return image


def _set_info(image: Any, info: dict[Any, Any]) -> None:
    image.info = info
