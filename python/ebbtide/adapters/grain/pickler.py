"""The pickle in which Grain sends a dataset to each worker: views and tensors go by reference."""

from __future__ import annotations

import io
import os
import pickle
import threading
import weakref
from typing import Any

from ebbtide import _native
from ebbtide._codec import storages, table, views
from ebbtide._errors import Error
from ebbtide._process.notices import note_partial
from ebbtide.adapters import _lanes

_LARGE_TENSOR_BYTES = 1 << 20

# A plain pickle of the ref to each storage's copy, which keeps that no longer than the workers do.
_copies: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
# Grain starts its workers from several threads at once, and each would make a copy.
_copying = threading.Lock()


class _ForWorkers(views.ByReference):
    def refer_to_storage(self, storage: Any) -> tuple[Any, ...] | None:
        try:
            if storage.nbytes() < _LARGE_TENSOR_BYTES:
                return None
            # So that a worker can start even if the keeper has died meanwhile.
            return _native.refer_to_view(_copy_once(storage).base, stays_in_memory=True)
        except Error:
            return None


class _StandIn:
    """`cloudpickle`, as the module that starts Grain's workers sees it."""

    def __init__(self, cloudpickle: Any) -> None:
        self._cloudpickle = cloudpickle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cloudpickle, name)

    def dumps(self, obj: object, protocol: int = pickle.HIGHEST_PROTOCOL) -> bytes:
        file = io.BytesIO()
        pickler = table.with_table(self._cloudpickle.Pickler)(file, protocol)
        pickler.packer = _ForWorkers()
        pickler.dump(obj)
        return file.getvalue()


def patch(module: Any) -> None:
    if hasattr(getattr(getattr(module, "cloudpickle", None), "Pickler", None), "dispatch_table"):
        module.cloudpickle = _StandIn(module.cloudpickle)
    else:
        note_partial("grain", "each worker gets its own copy of views and tensors")


def _copy_once(storage: Any) -> Any:
    """Grain pickles the dataset again for each worker, and the tensor may change in between."""
    store = _lanes.connected_store()
    with _copying:
        current = storages.ranges_of(storage, [(0, storage.nbytes())], is_guarded=True)
        try:
            copy = store.get(pickle.loads(_copies[storage]))
        except (KeyError, Error):
            copy = None
        if copy is None or not current.equals(copy.base):
            draft = store.create(len(current), "u1", timeout=0)
            draft._write(0, current)
            ref = draft.seal()
            _copies[storage], copy = pickle.dumps(ref), store.get(ref)
    return copy


def _reset_lock() -> None:
    global _copying
    _copying = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)
