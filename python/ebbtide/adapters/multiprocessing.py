"""multiprocessing's queues, and so `Pool`, `ProcessPoolExecutor` and the loaders built on them.

Only queues send through the store. The same pickler also serves `Connection.send`, which may be
talking to another host, where a ticket would mean nothing.
"""

import sys
from multiprocessing import connection, spawn
from typing import Any

from ebbtide._codec.packer import LARGE_BYTES
from ebbtide._process.notices import count_bypassed, warn_once
from ebbtide._transport import parcel
from ebbtide._transport.lane import Lane
from ebbtide._transport.picklers import ForkingPickler, is_stock
from ebbtide.adapters import _backlogs, _lanes, _polling, _pools, _queues
from ebbtide.adapters._patching import find
from ebbtide.adapters._queues import sending


def _counted(message: Any) -> Any:
    if len(message) >= LARGE_BYTES:
        count_bypassed("a queue has the program's own pickler, or another Python", len(message))
    return message


class _QueuePickler(ForkingPickler):  # type: ignore[misc]
    stands_for = ForkingPickler

    @staticmethod
    def dumps(obj: Any, *args: Any, **kwargs: Any) -> Any:
        lane = sending.lane
        if lane is None or not is_stock(ForkingPickler):
            return _counted(ForkingPickler.dumps(obj, *args, **kwargs))
        return parcel.dumps(lane, obj, *args, **kwargs)


def open_lane() -> Lane | None:
    pickler = sys.modules["multiprocessing.queues"]._ForkingPickler
    if not is_stock(getattr(pickler, "stands_for", pickler)):
        warn_once("pickler", "running without the store: multiprocessing's pickler was changed")
        return None
    return _lanes.open_lane(spawn.get_executable())


def patch_queues() -> None:
    queues = find("multiprocessing.queues", "_ForkingPickler", "Queue._feed", "SimpleQueue")
    _queues.open_lanes_in(queues, open_lane)
    _queues.send_through_lanes(queues)
    if queues._ForkingPickler is ForkingPickler:
        queues._ForkingPickler = _QueuePickler
    # Only speed depends on this.
    if hasattr(connection.Connection, "_poll"):
        _polling.patch(connection)


def _dump_task(lane: Lane, task: object) -> Any:
    pickler = connection._ForkingPickler  # type: ignore[attr-defined]
    return parcel.dumps(lane, task) if is_stock(pickler) else _counted(pickler.dumps(task))


def patch_pool() -> None:
    pool = find("multiprocessing.pool", *_pools.HOOKS)
    _pools.patch(pool, _dump_task)


def patch_executor() -> None:
    module = find("concurrent.futures.process", "ProcessPoolExecutor.submit", "_process_chunk")
    _backlogs.pace_executor(module)
