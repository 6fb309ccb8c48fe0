"""The pickle in which Grain sends a dataset to each worker: views and tensors go by reference."""

from __future__ import annotations

import collections
import io
import os
import pickle
import sys
import threading
import weakref
from typing import Any

from ebbtide import _by_reference, _native
from ebbtide._by_reference import Origin
from ebbtide._errors import Error
from ebbtide._native import Buffer, Ref
from ebbtide.adapters import _lanes

_LARGE_TENSOR_BYTES = 1 << 20

# A plain pickle of the ref to each storage's copy, which keeps that no longer than the workers do.
_copies: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
# Grain starts its workers from several threads at once, and each would make a copy.
_copying = threading.Lock()


class _StandIn:
    """`cloudpickle`, as the module that starts Grain's workers sees it."""

    def __init__(self, cloudpickle: Any) -> None:
        self._cloudpickle = cloudpickle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cloudpickle, name)

    def dumps(self, obj: object, protocol: int = pickle.HIGHEST_PROTOCOL) -> bytes:
        stock = self._cloudpickle.Pickler
        ours = _by_reference.array_reducers(stock.dispatch_table, protocol)
        ours[Ref] = lambda ref: (_native.redeem_ref, ref._issue())
        if typed_storage := getattr(sys.modules.get("torch"), "TypedStorage", None):
            ours[typed_storage] = _reduce_storage
        table = collections.ChainMap(ours, stock.dispatch_table)
        file = io.BytesIO()
        type("Pickler", (stock,), {"dispatch_table": table})(file, protocol).dump(obj)
        return file.getvalue()


def patch(module: Any) -> None:
    """Only memory depends on this, so a Grain that has moved these names gets no warning."""
    if hasattr(getattr(getattr(module, "cloudpickle", None), "Pickler", None), "dispatch_table"):
        module.cloudpickle = _StandIn(module.cloudpickle)


def _reduce_storage(typed: Any) -> Any:
    storage = typed._untyped_storage
    is_large = storage.device.type == "cpu" and storage.nbytes() >= _LARGE_TENSOR_BYTES
    origin = is_large and (_by_reference.origin_of_storage(storage) or _copy_once(storage))
    return (_load_storage, (origin, typed.dtype)) if origin else typed.__reduce__()


def _copy_once(storage: Any) -> Origin | None:
    """Grain pickles the dataset again for each worker, and the tensor may change in between."""
    current: Any = Buffer.foreign(storage.data_ptr(), storage.nbytes(), storage)
    try:
        store = _lanes.connected_store()
        with _copying:
            try:
                copy = store.get(pickle.loads(_copies[storage]))
            except (KeyError, Error):
                copy = None
            if copy is None or not current.has_bytes_of(copy.base):
                from numpy import frombuffer

                ref = store.put(frombuffer(current, "u1"), timeout=0)
                _copies[storage], copy = pickle.dumps(ref), store.get(ref)
    except Error:
        return None
    return _by_reference.origin_of(copy.base)


def _load_storage(origin: Origin, dtype: Any) -> Any:
    storage = _by_reference.load_storage(origin)
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _reset_lock() -> None:
    global _copying
    _copying = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)
