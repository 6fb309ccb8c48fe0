"""joblib's default backend, loky: its queues have a pickler of their own."""

from __future__ import annotations

import functools
import os
import pickle
import sys
import weakref
from typing import Any

from ebbtide import _native
from ebbtide._codec import arrays, table, views
from ebbtide._codec.packer import Call, Reducer
from ebbtide._errors import Error
from ebbtide._process import notices
from ebbtide._transport.lane import Lane
from ebbtide._transport.parcel import Parcel
from ebbtide.adapters import _joblib_pacing
from ebbtide.adapters._patching import find, partly
from ebbtide.adapters._queues import send_through_lanes, sending

_QUEUES = "joblib.externals.loky.backend.queues"
_MEMMAPPING = "joblib._memmapping_reducer"
_REDUCTION = "joblib.externals.loky.backend.reduction"

# Views of large arguments, by joblib's folder for the call and the array's id. Like joblib's own
# files, each is written once, however many tasks it goes to, and is dropped when the call ends.
_arguments: dict[str, dict[int, tuple[weakref.ref[Any], Any]]] = {}


class _LokyParcel(Parcel):
    def __init__(self, lane: Lane, reducers: dict[type, Any], pickler: Any) -> None:
        super().__init__(lane, table.PROTOCOL)
        self._given, self._pickler = reducers, table.with_table(pickler)
        self.reducers = sys.modules[_REDUCTION]._dispatch_table | reducers
        # torch does not know this pickler, so tensors go by value, as bytes in the pickle.
        self.takes_tensors = False

    def make_pickler(self, file: Any, protocol: int, buffer_callback: Any) -> Any:
        pickler = self._pickler(file, self._given)
        # loky's constructor takes no `buffer_callback`.
        reducers = pickler.dispatch_table
        pickle.Pickler.__init__(pickler, file, protocol, buffer_callback=buffer_callback)
        pickler._set_dispatch_table(reducers)
        return pickler

    def reduce(self, value: Any, reducer: Reducer) -> Any:
        stock = self._given.get(type(value))
        if stock is None or type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None):
            return super().reduce(value, reducer)
        memmapping = sys.modules[_MEMMAPPING]
        if value.dtype.hasobject or memmapping._get_backing_memmap(value) is not None:
            return NotImplemented
        is_result = stock is memmapping.reduce_array_memmap_backward
        if not (is_result or isinstance(stock, memmapping.ArrayMemmapForwardReducer)):
            return NotImplemented
        is_number = arrays.is_number(value.dtype)
        if is_result or stock._max_nbytes is None or value.nbytes <= stock._max_nbytes:
            return reducer(value, self) if is_number else NotImplemented
        reduced = self._share(stock, value) if is_number else NotImplemented
        if reduced is NotImplemented:
            notices.count_bypassed("joblib's own files carried large arguments", value.nbytes)
        return reduced

    def _share(self, stock: Any, array: Any) -> Any:
        # Other modes share writes, and a chosen folder may be meant to keep data out of memory.
        manager = getattr(stock._temp_folder_resolver, "__self__", None)
        has_folder = (
            getattr(manager, "_temp_folder_root", True) or "JOBLIB_TEMP_FOLDER" in os.environ
        )
        if stock._mmap_mode != "r" or has_folder or (scope := self.lane.scope()) is None:
            return NotImplemented
        known, key = _arguments.setdefault(stock._temp_folder, {}), id(array)
        reduced = NotImplemented
        if key in known and known[key][0]() is array:
            reduced = views.reduce_array(known[key][1], scope, 0)
        if reduced is NotImplemented:
            try:
                view = scope.store.get(scope.store.put(array, timeout=0))
            except Error as error:
                notices.warn_once("joblib", f"leaving large arguments to joblib's files: {error}")
                return NotImplemented
            known[key] = weakref.ref(array, lambda _: known.pop(key, None)), view
            _native.count_carried(array.nbytes)
            reduced = views.reduce_array(view, scope, 0)
        if reduced is NotImplemented:
            return NotImplemented
        return _as_memmap, (Call(reduced[0], *reduced[1]),)


def _as_memmap(view: Any) -> Any:
    """Tasks get a read-only `numpy.memmap`, as they do from joblib."""
    array = view.view(sys.modules["numpy"].memmap)
    array.mode, array.offset = "r", 0
    return array


def patch_joblib() -> None:
    queues = find(_QUEUES, "dumps", "Queue._feed", "SimpleQueue.put")
    reduction = find(_REDUCTION, "_LokyPickler._set_dispatch_table", "_dispatch_table")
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
        lane, pickler = sending.lane, reduction._LokyPickler
        if lane and reducers and protocol is None and issubclass(pickler, pickle.Pickler):
            sent_before = lane.sent_bytes
            message = _LokyParcel(lane, reducers, pickler).pack(obj)
            _joblib_pacing.note_moved(lane.sent_bytes - sent_before)
            return message
        return stock_dumps(obj, reducers, protocol)

    @functools.wraps(stock_clean)
    def clean(self: Any, context_id: Any = None, *args: Any, **kwargs: Any) -> Any:
        # With no id, joblib calls this again for each.
        _arguments.pop(self._cached_temp_folders.get(context_id), None)
        return stock_clean(self, context_id, *args, **kwargs)

    send_through_lanes(queues)
    queues.dumps, manager._clean_temporary_resources = dumps, clean
    partly("joblib", "it may hold more tasks and results at once", _joblib_pacing.patch)
