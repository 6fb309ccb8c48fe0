"""`ebbtide.SharedList`."""

from __future__ import annotations

import array
import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, Self, TypeVar

from ebbtide._codec import table
from ebbtide._codec.packer import Packer
from ebbtide._codec.values import Storing
from ebbtide._native import Items, Ref, Store
from ebbtide._store.connect import default_store
from ebbtide._transport.picklers import ForkingPickler

Item = TypeVar("Item")

# All that building a list keeps outside the store.
_CHUNK_BYTES = 2 << 20


class SharedList(Items, Sequence[Item]):
    """A read-only sequence that is held once in a store, however many processes read it.

    Items are strings, bytes or anything picklable. Each access decodes a new copy of one.
    """

    __slots__ = ("__weakref__", "_chunks", "_store")
    _chunks: Ref
    _store: Store

    def __new__(cls, iterable: Iterable[Item] = (), *, store: Store | None = None) -> Self:
        store = default_store() if store is None else store
        items: Self = _open(cls, store, _write(iterable, store.put))
        return items

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, by_reference)

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        # Grain checks that a checkpoint is of the same source by this, so it has no address.
        return f"<ebbtide.SharedList of {len(self)} items>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if _is_for_grains_workers(sys._getframe().f_back):
            return by_reference(self)
        state = getattr(self, "__dict__", None)
        return SharedList.__new__, (type(self), list(_as_stored(self))), state


def by_reference(items: SharedList[Any]) -> tuple[Any, ...]:
    return _open, (type(items), items._store, items._chunks), getattr(items, "__dict__", None)


def _reduce(items: SharedList[Any], packer: Packer) -> Any:
    if isinstance(packer, _Recording):
        return NotImplemented
    # A store can keep only its own objects alive, so it gets a copy of a list from another.
    if not isinstance(packer, Storing) or items._store._id == packer.store._id:
        return by_reference(items)
    chunks = _write(_as_stored(items), functools.partial(packer.store.put, timeout=packer.timeout))
    return _open, (type(items), Store._of(chunks), chunks), getattr(items, "__dict__", None)


class _Recording(Packer):
    """An item is a plain pickle."""

    takes_arrays = takes_tensors = False


def _as_stored(items: Items) -> Iterator[Any]:
    """Past a subclass's own `__getitem__`, which would otherwise be applied twice."""
    return map(functools.partial(Items.__getitem__, items), range(Items.__len__(items)))


def _is_for_grains_workers(caller: FrameType | None) -> bool:
    """Grain's pickler has no hook, and a pickle for anyone else may be going to a file."""
    while caller and caller.f_globals.get("__name__", "").startswith(("cloudpickle.", "ebbtide.")):
        caller = caller.f_back
    return caller is not None and caller.f_globals.get("__name__", "").startswith("grain.")


def _open(kind: Any, store: Store, chunks: Ref) -> Any:
    items = Items.__new__(kind, [store.get(chunk)[:2] for chunk in store.get(chunks)], pickle.loads)
    # A handle of its own, which outlasts the caller's `close`.
    items._store, items._chunks = Store._of(chunks), chunks
    return items


def _write(iterable: Iterable[object], put: Callable[[object], Ref]) -> Ref:
    """A list of chunks in the form that `Items` reads. Each keeps alive the refs in its records."""
    chunks: list[Ref] = []
    data, ends, packer = io.BytesIO(), array.array("Q"), _Recording()
    refs = packer.refs

    def flush() -> None:
        with data.getbuffer() as written:
            parts = pickle.PickleBuffer(bytearray(written)), pickle.PickleBuffer(ends[:])
        chunks.append(put((*parts, refs)))
        del ends[:], refs[:]
        data.seek(0)
        data.truncate()

    pickler = table.Pickler(data, table.PROTOCOL)
    pickler.packer = packer
    for item in iterable:
        if type(item) is bytes:
            data.write(item + b"b")
        elif type(item) is str and (text := _utf8(item)) is not None:
            data.write(text + b"s")
        else:
            pickler.dump(item)
            pickler.clear_memo()
            data.write(b"p")
        ends.append(end := data.tell())
        if end + 8 * len(ends) >= _CHUNK_BYTES:
            flush()
    if ends:
        flush()
    return put(chunks)


def _utf8(text: str) -> bytes | None:
    """`None` for text with surrogates, such as a file name that is not UTF-8."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return None


table.REDUCERS[f"{SharedList.__module__}.SharedList"] = _reduce
ForkingPickler.register(SharedList, by_reference)
