"""Finds the attribute of a data set that takes most of a worker's private memory.

It weighs a sample of each container, and runs none of the program's code. Touching an object that
is still shared with the parent takes a page fault, which tells what the worker has really copied
from what is merely large.
"""

import collections
import contextlib
import gc
import itertools
import mmap
import resource
import sys
import types
from collections.abc import Iterator
from typing import Any

_SAMPLE = 64
# Of a dict or a set, whose items can only be had in a row, and so lie on few pages.
_STRETCH = 1024
# Weighing takes a few of its own.
_OWN_FAULTS = 12
_MOST_OWNERS = 200
_MOST_VISITS = 20_000
_MOST_DEPTH = 8
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_FLAT = (str, bytes, bytearray, int, float)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)

# Each search takes another sample, since the last has copied its own.
_turns = itertools.count()


def heaviest(datasets: list[object]) -> tuple[str, int] | None:
    """Its name, as `Class.attribute`, and its bytes."""
    # Another thread may change a container meanwhile.
    with contextlib.suppress(RuntimeError, IndexError):
        turn = next(_turns)
        weights = [(name, _private_bytes(value, turn)) for name, value in _attributes(datasets)]
        return max(weights, key=lambda weight: weight[1], default=None)
    return None


def _is_a(value: object, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its class."""
    return issubclass(type(value), kinds)


def _variables(value: object) -> dict[str, Any]:
    """Nothing for what is best weighed as a whole."""
    if _is_a(value, _CODE) or str(type(value).__module__).startswith("pandas"):
        return {}
    variables: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        variables.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    variables[name] = slot.__get__(value)
    return variables


def _attributes(datasets: list[object]) -> Iterator[tuple[str, Any]]:
    """Those of the data sets, and of the objects that they wrap."""
    owners, seen = collections.deque(datasets), set(map(id, datasets))
    yield from ((f"the {type(d).__name__} itself", d) for d in datasets if _is_a(d, _CONTAINERS))
    for _ in range(_MOST_OWNERS):
        if not owners:
            return
        owner = owners.popleft()
        for name, value in _variables(owner).items():
            if id(value) in seen:
                continue
            seen.add(id(value))
            is_few = type(value) in (list, tuple) and 0 < len(value) <= _SAMPLE
            if is_few and all(map(_variables, value)):
                owners.extend(value)
            elif not _is_a(value, _CONTAINERS) and _variables(value):
                owners.append(value)
            else:
                yield f"{type(owner).__name__}.{name}", value


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def _private_bytes(value: object, turn: int) -> int:
    scale, faults_before = _Scale(turn), _faults()
    nbytes = scale.weigh(value, _MOST_DEPTH)
    faults, pages = _faults() - faults_before, len(scale.pages)
    if faults > _OWN_FAULTS and faults >= 0.8 * pages:
        return 0
    return int(nbytes * (1 - max(0, faults - _OWN_FAULTS) / pages))


class _Scale:
    def __init__(self, turn: int) -> None:
        self._turn = turn
        self.pages: set[int] = set()
        self._seen: set[int] = set()

    def weigh(self, value: Any, depth: int) -> float:
        self.pages.add(id(value) // mmap.PAGESIZE)
        if id(value) in self._seen or _is_a(value, _CODE):
            return 0
        self._seen.add(id(value))
        if type(value) in _FLAT:
            return sys.getsizeof(value)
        # Many references to one array, as in a cache, are what makes a leak. A lone one is shared.
        own_bytes = type(value).__basicsize__ + (depth < _MOST_DEPTH and _data_bytes(value))
        sample, count = _sample_of(value, self._turn) if depth else ([], 0)
        affordable = itertools.takewhile(lambda _: len(self._seen) < _MOST_VISITS, sample)
        weights = [self.weigh(item, depth - 1) for item in affordable]
        return own_bytes + sum(weights) * count / max(len(weights), 1)


def _is_exactly(value: object, module: str, name: str) -> bool:
    return type(value) is getattr(sys.modules.get(module), name, None)


def _data_bytes(value: Any) -> int:
    if _is_exactly(value, "numpy", "ndarray"):
        return int(value.nbytes) if value.base is None else 0
    if _is_exactly(value, "torch", "Tensor") and value.layout is sys.modules["torch"].strided:
        return int(value.nbytes)
    return 0


def _sample_of(value: Any, turn: int) -> tuple[list[Any], int]:
    """Some of the objects that it refers to, and how many there are. It touches no others."""
    kind: Any = next((kind for kind in _CONTAINERS if _is_a(value, kind)), None)
    if _is_exactly(value, "numpy", "ndarray") and value.dtype == object:
        return [value.flat[at] for at in _spread(value.size, turn)], value.size
    if kind is None:
        referents = gc.get_referents(value)
        return referents[:_SAMPLE], len(referents)
    count = kind.__len__(value)
    if kind in (list, tuple):
        return [kind.__getitem__(value, at) for at in _spread(count, turn)], count
    start = turn * _STRETCH if (turn + 1) * _STRETCH <= count else 0
    if kind is dict:
        pairs = itertools.islice(dict.items(value), start, start + _STRETCH)
        return [half for pair in pairs for half in pair], 2 * count
    return list(itertools.islice(kind.__iter__(value), start, start + _STRETCH)), count


def _spread(count: int, turn: int) -> range:
    step = count // _SAMPLE + 1
    # By the golden ratio, so that no turn comes near an earlier one.
    return range(int(turn * 0.618 % 1 * step), count, step)
