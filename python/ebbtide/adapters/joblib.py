"""joblib's default backend, loky: its queues have a pickler of their own."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from typing import Any

from ebbtide import _leaves, _native, _notices
from ebbtide._errors import Error
from ebbtide._native import Ref
from ebbtide._transport import Lane, Parcel
from ebbtide.adapters import find
from ebbtide.adapters.multiprocessing import send_through_lanes, sending

_QUEUES = "joblib.externals.loky.backend.queues"
_MEMMAPPING = "joblib._memmapping_reducer"
_REDUCTION = "joblib.externals.loky.backend.reduction"
_PROTOCOL = 5

# Large arguments, by joblib's folder for the call and the array's id. Like joblib's own files,
# each is written once, however many tasks it goes to, and is dropped when the call ends.
_arguments: dict[str, dict[int, tuple[weakref.ref[Any], Ref]]] = {}


class _LokyParcel(Parcel):
    def __init__(self, lane: Lane, reducers: dict[type, Any]) -> None:
        super().__init__(lane, _PROTOCOL)
        self._store, self._reducers = lane.scope.store, reducers

    def pickle(self, value: object) -> memoryview:
        reducers = {**self._reducers, Ref: self.reduce_ref}
        ndarray = _leaves.array_type()
        if ndarray is not None and ndarray in reducers:
            reducers[ndarray] = functools.partial(self._reduce, reducers[ndarray])
        stream: memoryview = sys.modules[_REDUCTION].dumps(value, reducers=reducers)
        return stream

    def _reduce(self, stock: Any, array: Any) -> Any:
        memmapping = sys.modules[_MEMMAPPING]
        is_plain = array.dtype.isbuiltin == 1 and array.dtype.kind in "biufc"
        if not is_plain or memmapping._get_backing_memmap(array) is not None:
            return stock(array)
        if stock is memmapping.reduce_array_memmap_backward:
            return self.reduce_array(array)
        if not isinstance(stock, memmapping.ArrayMemmapForwardReducer):
            return stock(array)
        if stock._max_nbytes is None or array.nbytes <= stock._max_nbytes:
            return self.reduce_array(array)
        return self._share(stock, array) or stock(array)

    def _share(self, stock: Any, array: Any) -> _leaves.Reduced | None:
        # Other modes share writes, and a chosen folder may be meant to keep data out of memory.
        manager = getattr(stock._temp_folder_resolver, "__self__", None)
        has_folder = (
            getattr(manager, "_temp_folder_root", True) or "JOBLIB_TEMP_FOLDER" in os.environ
        )
        if stock._mmap_mode != "r" or has_folder:
            return None
        known = _arguments.setdefault(stock._temp_folder, {})
        key = id(array)
        if key not in known or known[key][0]() is not array:
            try:
                ref = self._store.put(array, timeout=0)
            except Error as error:
                _notices.warn_once("joblib", f"leaving large arguments to joblib's files: {error}")
                return None
            known[key] = weakref.ref(array, lambda _: known.pop(key, None)), ref
            _notices.count_batch(array.nbytes, None)
        return _as_memmap, (self._lane.whereabouts, known[key][1])


def _as_memmap(whereabouts: tuple[int, bytes], ref: Ref) -> Any:
    """Tasks get a read-only `numpy.memmap`, as they do from joblib."""
    import numpy as np

    array = _native.rejoin(whereabouts).get(ref).view(np.memmap)
    array.mode, array.offset = "r", 0
    return array


def patch_joblib() -> None:
    queues = find(_QUEUES, "dumps", "Queue._feed", "SimpleQueue.put")
    find(_REDUCTION, "dumps")
    memmapping = find(
        _MEMMAPPING,
        "_get_backing_memmap",
        "reduce_array_memmap_backward",
        "ArrayMemmapForwardReducer._temp_folder",
        "TemporaryResourcesManager._clean_temporary_resources",
    )
    manager = memmapping.TemporaryResourcesManager
    stock_dumps, stock_clean = queues.dumps, manager._clean_temporary_resources

    def dumps(obj: Any, reducers: Any = None, protocol: int | None = None) -> Any:
        if sending.lane is None or not reducers or protocol is not None:
            return stock_dumps(obj, reducers, protocol)
        return _LokyParcel(sending.lane, reducers).pack(obj)

    @functools.wraps(stock_clean)
    def clean(self: Any, context_id: Any = None, *args: Any, **kwargs: Any) -> Any:
        # With no id, joblib calls this again for each.
        _arguments.pop(self._cached_temp_folders.get(context_id), None)
        return stock_clean(self, context_id, *args, **kwargs)

    send_through_lanes(queues)
    queues.dumps, manager._clean_temporary_resources = dumps, clean
