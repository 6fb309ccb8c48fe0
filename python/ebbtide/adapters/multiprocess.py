"""`multiprocess`, the fork of multiprocessing that pickles with dill, as `datasets` uses it."""

import sys
from typing import Any

from ebbtide._codec import arrays, table
from ebbtide._codec.packer import Reducer
from ebbtide._transport.lane import Lane
from ebbtide._transport.parcel import Parcel
from ebbtide.adapters import _lanes, _pools, _queues
from ebbtide.adapters._patching import find
from ebbtide.adapters._queues import sending

_REDUCTION = "multiprocess.reduction"


class _DillParcel(Parcel):
    loads = b"cdill\nloads\n"

    def __init__(self, lane: Lane, pickler: Any) -> None:
        super().__init__(lane, sys.modules["dill"].settings["protocol"])
        self._pickler = table.with_table(pickler)
        self.reducers = pickler._extra_reducers
        # torch does not know this pickler, so tensors go by value, as bytes in the pickle.
        self.takes_tensors = False

    def reduce(self, value: Any, reducer: Reducer) -> Any:
        # Unlike pickle, dill keeps the attributes of an array's subclass.
        if reducer is arrays.reduce_array and getattr(value, "__dict__", None):
            return NotImplemented
        return super().reduce(value, reducer)

    def make_pickler(self, file: Any, protocol: int, buffer_callback: Any) -> Any:
        return self._pickler(file, protocol, buffer_callback=buffer_callback)


def _dumps(lane: Lane | None, value: object, pickler: Any) -> Any:
    reduction = sys.modules[_REDUCTION]
    is_stock = getattr(pickler.dumps, "__globals__", None) is vars(reduction)
    return _DillParcel(lane, pickler).pack(value) if lane and is_stock else pickler.dumps(value)


def patch_queues() -> None:
    queues = find("multiprocess.queues", "_ForkingPickler", "Queue._feed", "SimpleQueue")
    find(_REDUCTION, "ForkingPickler._extra_reducers")
    find("dill", "settings", "loads")
    stock = queues._ForkingPickler

    def open_lane() -> Lane | None:
        spawn = sys.modules.get("multiprocess.spawn")
        return _lanes.open_lane(spawn.get_executable() if spawn else sys.executable)

    def dumps(obj: Any) -> Any:
        return _dumps(sending.lane, obj, stock)

    _queues.open_lanes_in(queues, open_lane)
    _queues.send_through_lanes(queues)
    queues._ForkingPickler = type(stock.__name__, (stock,), {"dumps": staticmethod(dumps)})


def patch_pool() -> None:
    pool = find("multiprocess.pool", *_pools.HOOKS)
    connection = find("multiprocess.connection", "_ForkingPickler")
    _pools.patch(pool, lambda lane, task: _dumps(lane, task, connection._ForkingPickler))
