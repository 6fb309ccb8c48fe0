"""multiprocessing's queues, and so `Pool`, `ProcessPoolExecutor` and the loaders built on them.

Only queues are patched. The same pickler also serves `Connection.send`, which may be talking to
another host, where a ticket would mean nothing.
"""

import functools
import threading
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

from ebbtide._transport import Lane, Parcel
from ebbtide.adapters import _lanes, require

# Both ends of a queue's pipe carry its lane, so that it lasts as long as either.
_LANE = "_ebbtide_lane"

_sending = threading.local()


class _QueuePickler(ForkingPickler):
    @classmethod
    def dumps(cls, obj: Any, protocol: int | None = None) -> memoryview:
        lane: Lane | None = getattr(_sending, "lane", None)
        return (
            ForkingPickler.dumps(obj, protocol)
            if lane is None
            else Parcel(lane, protocol).pack(obj)
        )


class _EndWithLane:
    """Pickles a pipe's end together with its lane."""

    def __init__(self, end: Any, handed: tuple[Any, ...]) -> None:
        self._arguments = end, handed

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin_lane, self._arguments


def _rejoin_lane(end: Any, handed: tuple[Any, ...]) -> Any:
    setattr(end, _LANE, _lanes.take_over(*handed))
    return end


def _patch_lifetime(kind: Any) -> None:
    stock_init, stock_getstate = kind.__init__, kind.__getstate__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        lane = _lanes.open_lane()
        setattr(self._reader, _LANE, lane)
        setattr(self._writer, _LANE, lane)

    @functools.wraps(stock_getstate)
    def __getstate__(self: Any) -> tuple[Any, ...]:
        state: tuple[Any, ...] = stock_getstate(self)
        lane = getattr(self._writer, _LANE, None)
        handed = lane and _lanes.hand_over(lane)
        if not handed:
            return state
        return tuple(_EndWithLane(item, handed) if item is self._writer else item for item in state)

    kind.__init__, kind.__getstate__ = __init__, __getstate__


def patch_queues(queues: ModuleType) -> None:
    require(queues, "_ForkingPickler", "Queue", "SimpleQueue")
    require(queues.Queue, "_feed")
    stock_feed, stock_put = queues.Queue._feed, queues.SimpleQueue.put

    @functools.wraps(stock_feed)
    def _feed(buffer: Any, notempty: Any, send_bytes: Any, *rest: Any) -> None:
        _sending.lane = getattr(getattr(send_bytes, "__self__", None), _LANE, None)
        stock_feed(buffer, notempty, send_bytes, *rest)

    @functools.wraps(stock_put)
    def put(self: Any, obj: Any) -> None:
        outer = getattr(_sending, "lane", None)
        _sending.lane = getattr(self._writer, _LANE, None)
        try:
            stock_put(self, obj)
        finally:
            _sending.lane = outer

    _patch_lifetime(queues.Queue)
    _patch_lifetime(queues.SimpleQueue)
    queues.Queue._feed = staticmethod(_feed)
    queues.SimpleQueue.put = put
    queues._ForkingPickler = _QueuePickler  # type: ignore[attr-defined]


def patch_pool(pool: ModuleType) -> None:
    """A pool sends its tasks past the queue, straight down the pipe."""
    require(pool.Pool, "_setup_queues")
    stock_setup = pool.Pool._setup_queues

    @functools.wraps(stock_setup)
    def _setup_queues(self: Any) -> None:
        stock_setup(self)
        writer = getattr(self._quick_put, "__self__", None)
        lane = getattr(writer, _LANE, None)
        if writer is not None and lane is not None:
            self._quick_put = lambda task: writer.send_bytes(Parcel(lane).pack(task))

    pool.Pool._setup_queues = _setup_queues
