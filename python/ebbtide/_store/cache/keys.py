"""From a call's arguments, or an index, to the digest that finds its entry."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import operator
import os
import stat
import sys
from typing import Any

from ebbtide._errors import InvalidInput

_LONGEST_PATH = 4096


def digest(description: object) -> bytes:
    """Of nested tuples of built-in values, whose text is the same in every process."""
    return hashlib.blake2b(ascii(description).encode(), digest_size=16).digest()


def of_call(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bytes:
    named = [(name, _describe(keywords[name])) for name in sorted(keywords)]
    return digest(("call", [*map(_describe, arguments)], named))


def plain_index(index: Any) -> Any:
    """Samplers give the same index as an `int`, a NumPy integer or a tensor."""
    if getattr(index, "ndim", None) == 0:
        with contextlib.suppress(TypeError):
            return operator.index(index)
    return index


def of_index(index: Any) -> bytes:
    return digest(("index", index if type(index) is int else _describe(index)))


def _describe(value: Any) -> object:
    kind = type(value)
    # A spawned worker knows the main module by another name.
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    return module, kind.__qualname__, _contents(value)


def _contents(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return value.name or _describe(value.value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = {field.name for field in dataclasses.fields(value)}
        names = names.union(getattr(value, "__dict__", ()))
        return [(name, _describe(getattr(value, name))) for name in sorted(names)]
    if isinstance(value, os.PathLike):
        return _contents(os.fspath(value))
    if not getattr(value, "__dict__", None):
        match value:
            case None:
                return None
            case str():
                return str.__str__(value), _file_at(value)
            case bytes():
                return bytes.hex(value), _file_at(value)
            case int():
                return hex(value)
            case float() | complex():
                return value.real.hex(), value.imag.hex()
            case tuple() | list():
                return [*map(_describe, value)]
            case dict():
                return [*map(_describe, value.items())]
            case set() | frozenset():
                return sorted(ascii(_describe(member)) for member in value)
            case range() | slice():
                return _contents((value.start, value.stop, value.step))
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, (numpy.number, numpy.bool_, numpy.datetime64)):
            return value.dtype.str, value.tobytes()
    raise InvalidInput(
        f"a cache cannot be keyed by a value of type {type(value).__qualname__:.200}. Pass plain "
        "values, such as numbers, text, paths and tuples of them, and bind anything else with "
        "functools.partial before caching."
    )


def _file_at(path: str | bytes) -> object:
    if len(path) > _LONGEST_PATH:
        return None
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            return None
        return found.st_size, found.st_mtime_ns, None if os.path.isabs(path) else os.getcwd()
    except (OSError, ValueError):
        return None
