"""What a dataset holds of the store reaches a starting worker by reference.

Only the picklers that start workers use these. Any other pickle of a view has its bytes.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from multiprocessing import reduction
from typing import IO, Any

from ebbtide import _leaves, _tensors
from ebbtide._errors import Error
from ebbtide._native import Buffer, Ref, Store
from ebbtide._picklers import ForkingPickler
from ebbtide._transport import LARGE_BYTES

# A store, an object in it, and the start and length of some of that object's bytes.
Origin = tuple[Store, Ref, int, int]
Reducer = Callable[[Any], Any]


def origin_of(buffer: object) -> Origin | None:
    """`None` unless the store has the very bytes that the buffer has now."""
    try:
        return buffer.origin() if isinstance(buffer, Buffer) else None
    except Error:
        return None


def origin_of_storage(storage: Any) -> Origin | None:
    buffer = getattr(storage, "_ebbtide_buffer", None)
    # Sharing or resizing a storage moves it.
    is_in_place = isinstance(buffer, Buffer) and buffer.address == storage.data_ptr()
    return origin_of(buffer) if is_in_place else None


def reduce_array(stock: Reducer, array: Any) -> Any:
    base = array.base if array.nbytes >= LARGE_BYTES else None
    while isinstance(base, type(array)):
        base = base.base
    origin = origin_of(base)
    if origin is None or base is None:
        return stock(array)
    geometry = array.shape, array.dtype, array.ctypes.data - base.address, array.strides
    return _load_array, (origin, array.flags.writeable, *geometry)


def _load_array(origin: Origin, is_writable: bool, shape: Any, dtype: Any, *place: Any) -> Any:
    from numpy import ndarray

    buffer: Any = _read(origin)
    return ndarray(shape, dtype, buffer.writable() if is_writable else buffer, *place)


def load_storage(origin: Origin) -> Any:
    __import__("torch")
    return _tensors.storage_over(_read(origin).writable())


def _read(origin: Origin) -> Buffer:
    store, *place = origin
    return store._read(*place)  # type: ignore[arg-type]


def _reduce_storage(stock: Reducer, storage: Any) -> Any:
    origin = origin_of_storage(storage)
    return stock(storage) if origin is None else (load_storage, (origin,))


def array_reducers(stock: Any, protocol: int) -> dict[type, Reducer]:
    """What to add to the dispatch table `stock`."""
    ndarray = _leaves.array_type()
    if ndarray is None:
        return {}
    reduce = stock.get(ndarray) or (lambda array: array.__reduce_ex__(protocol))
    return {ndarray: functools.partial(reduce_array, reduce)}


def dump(obj: object, file: IO[bytes], protocol: int | None = None) -> None:
    """Stands in for the function with which `spawn` and `forkserver` pickle a new process."""
    pickler = reduction.ForkingPickler(file, protocol)
    # A pickler of the program's own may have no table, or share one with all of its kind.
    if isinstance(pickler, ForkingPickler):
        table: Any = pickler.dispatch_table
        table |= array_reducers(table, pickle.DEFAULT_PROTOCOL if protocol is None else protocol)
        storage = getattr(sys.modules.get("torch"), "UntypedStorage", None)
        if storage in table:
            table[storage] = functools.partial(_reduce_storage, table[storage])
    pickler.dump(obj)


def patch_process_start() -> None:
    """Only the store's own views are treated differently, so this waits for no `install()`."""
    if reduction.dump.__module__ == reduction.__name__:
        reduction.dump = dump  # type: ignore[assignment]
