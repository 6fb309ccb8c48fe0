"""Whether loading a sample again has given what the cache has.

Pickles cannot be compared, since equal values pickle differently from one process to the next.
"""

from __future__ import annotations

import cmath
import sys
from collections.abc import Iterator
from typing import Any

# A sum's last digits change with the number of threads, which differs in a loader's workers.
_TOLERANCE = 1e-5


def find_difference(cached: Any, fresh: Any) -> str | None:
    """The way to a part that differs, such as `[0]['image']`, or `None` if none does."""
    pending = [("", cached, fresh)]
    # Keeps each pair alive, so that no id is used twice.
    seen: dict[tuple[int, int], object] = {}
    while pending:
        way, ours, theirs = pair = pending.pop()
        if ours is theirs or seen.setdefault((id(ours), id(theirs)), pair) is not pair:
            continue
        if type(ours) is not type(theirs):
            return way
        is_same = _compare_leaves(ours, theirs)
        if is_same is None:
            our_parts, their_parts = dict(_parts(ours)), dict(_parts(theirs))
            is_same = our_parts.keys() == their_parts.keys()
            pending += [
                (way + step[0], part, their_parts.get(step)) for step, part in our_parts.items()
            ]
        if not is_same:
            return way
    return None


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _compare_leaves(ours: Any, theirs: Any) -> bool | None:
    """`None` for values that have to be compared part by part."""
    if isinstance(ours, float | complex):
        both_nan = cmath.isnan(ours) and cmath.isnan(theirs)
        return both_nan or cmath.isclose(ours, theirs, rel_tol=_TOLERANCE)
    if isinstance(ours, int | str | bytes | bytearray | set | frozenset):
        return bool(ours == theirs)
    if _is_a(ours, "PIL.Image", "Image"):
        return bool(
            (ours.mode, ours.size, ours.tobytes()) == (theirs.mode, theirs.size, theirs.tobytes())
        )
    if _is_a(ours, "torch", "Tensor"):
        return _compare_tensors(ours, theirs)
    if _is_a(ours, "numpy", "ndarray") or _is_a(ours, "numpy", "generic"):
        return _compare_arrays(ours, theirs)
    return None


def _compare_arrays(ours: Any, theirs: Any) -> bool | None:
    numpy = sys.modules["numpy"]
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.dtype.hasobject or ours.dtype.names:
        return None
    if ours.tobytes() == theirs.tobytes():
        return True
    if ours.dtype.kind not in "fc":
        return False
    with numpy.errstate(all="ignore"):
        ours, theirs = numpy.asarray(ours), numpy.asarray(theirs)
        scale = float(numpy.abs(ours).max(where=numpy.isfinite(ours), initial=0))
        return bool(numpy.allclose(ours, theirs, 0, _TOLERANCE * scale, equal_nan=True))


def _compare_tensors(ours: Any, theirs: Any) -> bool | None:
    """Leaves out a subclass's attributes, where MONAI notes the addresses of its transforms."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        has_own_dispatch = type(ours).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if ours.layout is not torch.strided or ours.is_nested or ours.is_meta or has_own_dispatch:
            return None
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        if torch.equal(ours, theirs):
            return True
        if not (ours.is_floating_point() or ours.is_complex()):
            return False
        wide = torch.complex128 if ours.is_complex() else torch.float64
        ours, theirs = ours.detach().to(wide), theirs.detach().to(wide)
        scale = float(ours.abs().nan_to_num(0, 0, 0).max())
        return bool(torch.allclose(ours, theirs, 0, _TOLERANCE * scale, equal_nan=True))


def _parts(value: Any) -> Iterator[tuple[tuple[str, object], Any]]:
    """Each comes with its step on the way there, and what else tells it from the others."""
    if _is_a(value, "numpy", "ndarray") or _is_a(value, "numpy", "void"):
        if value.dtype.names:
            yield from (((f"[{name!r}]", 0), value[name]) for name in value.dtype.names)
        else:
            yield ("", 0), value.tolist()
    elif isinstance(value, dict):
        for number, (key, part) in enumerate(value.items()):
            # Other keys may be equal to nothing but themselves.
            is_plain = isinstance(key, int | str)
            yield ((f"[{key!r:.40}]", key), part) if is_plain else (("", (number,)), (key, part))
    elif isinstance(value, list | tuple):
        yield from (((f"[{number}]", 0), part) for number, part in enumerate(value))
    elif _is_a(value, "torch", "TypedStorage") or _is_a(value, "torch", "UntypedStorage"):
        torch = sys.modules["torch"]
        yield ("", 0), torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped())
    else:
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            # Such as a function, or what only a registered reducer can pickle.
            return
        # The first is how to make it, and the rest is what from.
        for number, part in enumerate(reduced[1:]):
            yield ("", number), list(part) if isinstance(part, Iterator) else part
