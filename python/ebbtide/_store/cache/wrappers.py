"""`ebbtide.cached`, and the function or data set that it gives."""

from __future__ import annotations

import copy
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from ebbtide import _native
from ebbtide._errors import InvalidInput
from ebbtide._native import Store
from ebbtide._store.cache import keys
from ebbtide._store.cache.link import Link
from ebbtide._store.cache.memo import CacheInfo, Count, Load, Memo, Transform
from ebbtide._store.connect import size_text

Arguments = ParamSpec("Arguments")
Sample = TypeVar("Sample", covariant=True)

# How Grain, torch_geometric and Hugging Face's data sets give samples, besides by index.
_FETCHERS = frozenset({"_getitems", "get", "iter"})


class _Indexable(Protocol[Sample]):
    def __getitem__(self, index: Any, /) -> Sample: ...


class _Cached:
    # In slots, so that they are apart from the attributes that are the source's.
    __slots__ = ("__weakref__", "_ebbtide_memo", "_ebbtide_source", "_ebbtide_transform")

    def __init__(self, source: Any, transform: Transform | None, memo: Memo) -> None:
        self._ebbtide_source, self._ebbtide_transform, self._ebbtide_memo = source, transform, memo

    def __reduce__(self) -> tuple[Any, ...]:
        # As state, since the source may refer back to this.
        return object.__new__, (type(self),), self._ebbtide_parts()

    def __setstate__(self, parts: tuple[Any, Transform | None, Memo]) -> None:
        type(self).__init__(self, *parts)

    def __repr__(self) -> str:
        # Grain checks by this that a checkpoint is of the same source.
        return f"ebbtide.cached({self._ebbtide_source!r})"

    def _ebbtide_parts(self) -> tuple[Any, Transform | None, Memo]:
        return self._ebbtide_source, self._ebbtide_transform, self._ebbtide_memo

    def _ebbtide_get(self, key: bytes, load: Load, count: Count = None) -> Any:
        return self._ebbtide_memo.get(key, load, count, self._ebbtide_transform)

    def __copy__(self) -> Self:
        source = copy.copy(self._ebbtide_source)
        return self._ebbtide_fill(object.__new__(type(self)), source, self._ebbtide_transform)

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        twin = copies[id(self)] = object.__new__(type(self))
        return self._ebbtide_fill(twin, *copy.deepcopy(self._ebbtide_parts()[:2], copies))

    def _ebbtide_fill(self, twin: Self, source: Any, transform: Transform | None) -> Self:
        """A copy of the source may be changed, so it has a cache of its own."""
        memo = self._ebbtide_memo
        if source is not self._ebbtide_source:
            memo = Memo(memo.link.twin(), memo.label, memo.verifies)
        twin.__setstate__((source, transform, memo))
        return twin

    def cache_info(self) -> CacheInfo:
        """Its `hits`, `misses`, `entries` and `bytes`, of all processes together."""
        return self._ebbtide_memo.info()

    def cache_clear(self) -> None:
        """Empties it for all processes, and starts its counts again."""
        self._ebbtide_memo.clear()


class CachedFunction(_Cached, Generic[Arguments, Sample]):
    """A function whose results are cached by its arguments."""

    def __init__(self, source: Any, transform: Transform | None, memo: Memo) -> None:
        super().__init__(source, transform, memo)
        functools.update_wrapper(self, source, updated=())

    def __call__(self, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Sample:
        load = functools.partial(self._ebbtide_source, *arguments, **keywords)
        sample: Sample = self._ebbtide_get(keys.of_call(arguments, keywords), load)
        return sample

    def __reduce__(self) -> tuple[Any, ...]:
        """As a decorator it has taken its function's name, by which that would be pickled."""
        place = f"{self.__module__}:{getattr(self, '__qualname__', '')}"
        if _is_at(place, self) and not _is_pickled_by_value(self.__module__):
            return _decorated, (place, self._ebbtide_memo)
        return super().__reduce__()


def _is_at(place: str, value: object) -> bool:
    try:
        return pkgutil.resolve_name(place) is value
    except (AttributeError, ImportError, ValueError):
        return False


def _is_pickled_by_value(module: str) -> bool:
    """cloudpickle's receivers may have another main module."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return module == "__main__" and "cloudpickle" in caller


def _decorated(place: str, memo: Memo) -> Any:
    """This process's own, which from now on shares the sender's cache."""
    function = pkgutil.resolve_name(place)
    function._ebbtide_memo = memo
    return function


class CachedDataset(_Cached, Generic[Sample]):
    """A data set whose samples are cached by index. Its other attributes are the source's."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Sample:
        if isinstance(index, slice):
            raise InvalidInput(
                "a cached data set cannot be sliced. Slice it before caching, or use a Subset."
            )
        source, index = self._ebbtide_source, keys.plain_index(index)
        count = getattr(source, "__len__", None)
        sample: Sample = self._ebbtide_get(keys.of_index(index), lambda: source[index], count)
        return sample

    def __len__(self) -> int:
        return len(self._ebbtide_source)

    def __bool__(self) -> bool:
        return not hasattr(self._ebbtide_source, "__len__") or len(self) > 0

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> Any:
        # Such as `__getitems__` and `__array__`, which frameworks prefer where they find them.
        if name.startswith(("__", "_ebbtide_")) or name in _FETCHERS:
            raise AttributeError(f"a cached data set has no {name!r}: samples come by index alone")
        if name == "transform" and self._ebbtide_has_the_only_transform():
            return self._ebbtide_transform
        found = getattr(self._ebbtide_source, name)
        is_method = inspect.ismethod(found) and found.__self__ is self._ebbtide_source
        return functools.partial(_call_method, self._ebbtide_source, name) if is_method else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(("__", "_ebbtide_")):
            super().__setattr__(name, value)
        elif name != "transform" or self._ebbtide_transform is None:
            setattr(self._ebbtide_source, name, value)
        elif self._ebbtide_has_the_only_transform():
            self._ebbtide_transform = _checked(value)
        else:
            raise InvalidInput(
                "this data set has one transform before the cache and one after it, so setting "
                ".transform is ambiguous. Call ebbtide.cached again, with the ones that you want."
            )

    def _ebbtide_has_the_only_transform(self) -> bool:
        has_one = self._ebbtide_transform is not None
        return has_one and getattr(self._ebbtide_source, "transform", None) is None


def _checked(transform: Transform | None) -> Transform | None:
    if transform is not None and not callable(transform):
        raise InvalidInput(f"transform must be callable, and {transform!r:.200} is not")
    return transform


def _call_method(source: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """A data set that the source derives from itself would have neither cache nor transform."""
    result = getattr(source, name)(*arguments, **keywords)
    kin = (kind for kind in type(source).__mro__ if "__getitem__" in vars(kind))
    if any(kind.__module__ != "builtins" and kind in type(result).__mro__ for kind in kin):
        raise InvalidInput(
            f"{name}() gives a data set that would go around the cache. Call it on the source, and "
            "cache what it gives."
        )
    return result


@overload
def cached(
    source: _Indexable[Any],
    *,
    transform: Transform | None = None,
    name: str | None = None,
    limit: int | str | None = None,
    verify: bool = True,
    store: Store | None = None,
) -> CachedDataset[Any]: ...
@overload
def cached(
    source: Callable[Arguments, Any],
    *,
    transform: Transform | None = None,
    name: str | None = None,
    limit: int | str | None = None,
    verify: bool = True,
    store: Store | None = None,
) -> CachedFunction[Arguments, Any]: ...
def cached(
    source: Any,
    *,
    transform: Transform | None = None,
    name: str | None = None,
    limit: int | str | None = None,
    verify: bool = True,
    store: Store | None = None,
) -> Any:
    """Keeps what a function or a data set gives, once for all workers and epochs.

    A function is keyed by its arguments, and a data set by index. `transform` runs after the
    cache on every access, so that is the place for random augmentation. `verify` loads a few
    samples again, and raises `InvalidInput` if they differ.

    The cache takes memory that is free, up to `limit` (bytes, or text such as "8GiB"), and gives
    it back when anything else needs it. With a `name`, all who use the `store` share it.
    """
    kind = type(source)
    is_dataset = hasattr(kind, "__getitem__")
    if not (is_dataset or callable(source)) or _is_a_stream(source):
        raise InvalidInput(
            f"cannot cache a source of type {kind.__qualname__:.200}. Give a function that returns "
            "a sample, or a data set that can be indexed."
        )
    transform = _checked(transform)
    if name is not None and not (isinstance(name, str) and name):
        raise InvalidInput(f"name must be text that is not empty, and {name!r:.200} is not")
    if store is not None and not isinstance(store, Store):
        raise InvalidInput(f"store must be what connect() gives, and {store!r:.200} is not")
    limit_bytes = None if (text := size_text(limit)) is None else _native.parse_size(text)
    named = kind if is_dataset else getattr(source, "func", source)
    label = getattr(named, "__qualname__", kind.__qualname__)
    memo = Memo(Link(name and str.__str__(name), limit_bytes, store), label, bool(verify))
    return (CachedDataset if is_dataset else CachedFunction)(source, transform, memo)


def _is_a_stream(source: Any) -> bool:
    """torch's `IterableDataset` inherits a `__getitem__` that only raises."""
    data = sys.modules.get("torch.utils.data")
    has_stub = data and getattr(type(source), "__getitem__", None) is data.Dataset.__getitem__
    tests = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return bool(has_stub) or any(test(source) for test in tests)
