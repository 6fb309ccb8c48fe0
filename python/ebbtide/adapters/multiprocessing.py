"""multiprocessing's queues, and so `Pool`, `ProcessPoolExecutor` and the loaders built on them.

Only queues are patched. The same pickler also serves `Connection.send`, which may be talking to
another host, where a ticket would mean nothing.
"""

import functools
import threading
from multiprocessing import connection
from typing import Any

from ebbtide import _connect, _transport
from ebbtide._picklers import ForkingPickler, is_stock
from ebbtide._transport import Lane
from ebbtide.adapters import _lanes, find

# Both ends of a queue's pipe carry its lane, so that it lasts as long as either.
_LANE = "_ebbtide_lane"


class _Sending(threading.local):
    """The lane of the queue that this thread is pickling for."""

    lane: Lane | None = None


sending = _Sending()


class _QueuePickler(ForkingPickler):  # type: ignore[misc]
    stands_for = ForkingPickler

    @staticmethod
    def dumps(obj: Any, *args: Any, **kwargs: Any) -> Any:
        lane = sending.lane
        if lane is None or not is_stock(ForkingPickler):
            return ForkingPickler.dumps(obj, *args, **kwargs)
        return _transport.dumps(lane, obj, *args, **kwargs)


class _EndWithLane:
    """Pickles a pipe's end together with its lane."""

    def __init__(self, end: Any, handed: tuple[Any, ...]) -> None:
        self._arguments = end, handed

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin_lane, self._arguments


def _rejoin_lane(end: Any, handed: tuple[Any, ...]) -> Any:
    _connect.install()
    setattr(end, _LANE, _lanes.take_over(*handed))
    return end


def _open_lanes_in(kind: Any) -> None:
    stock_init = kind.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        lane = _lanes.open_lane()
        setattr(self._reader, _LANE, lane)
        setattr(self._writer, _LANE, lane)

    kind.__init__ = __init__


def _hand_lanes_over_in(kind: Any) -> None:
    stock_getstate = kind.__getstate__

    @functools.wraps(stock_getstate)
    def __getstate__(self: Any) -> tuple[Any, ...]:
        state: tuple[Any, ...] = stock_getstate(self)
        lane = getattr(self._writer, _LANE, None)
        handed = lane and _lanes.hand_over(lane)
        if not handed:
            return state
        return tuple(_EndWithLane(item, handed) if item is self._writer else item for item in state)

    kind.__getstate__ = __getstate__


def send_through_lanes(queues: Any) -> None:
    """Sets `sending.lane` wherever a module's `Queue` and `SimpleQueue` pickle."""
    stock_feed, stock_put = queues.Queue._feed, queues.SimpleQueue.put

    @functools.wraps(stock_feed)
    def _feed(buffer: Any, notempty: Any, send_bytes: Any, *rest: Any) -> None:
        sending.lane = getattr(getattr(send_bytes, "__self__", None), _LANE, None)
        stock_feed(buffer, notempty, send_bytes, *rest)

    @functools.wraps(stock_put)
    def put(self: Any, obj: Any) -> None:
        outer, sending.lane = sending.lane, getattr(self._writer, _LANE, None)
        try:
            stock_put(self, obj)
        finally:
            sending.lane = outer

    _hand_lanes_over_in(queues.Queue)
    _hand_lanes_over_in(queues.SimpleQueue)
    queues.Queue._feed = staticmethod(_feed)
    queues.SimpleQueue.put = put


def patch_queues() -> None:
    queues = find("multiprocessing.queues", "_ForkingPickler", "Queue._feed", "SimpleQueue")
    _open_lanes_in(queues.Queue)
    _open_lanes_in(queues.SimpleQueue)
    send_through_lanes(queues)
    if queues._ForkingPickler is ForkingPickler:
        queues._ForkingPickler = _QueuePickler


def patch_pool() -> None:
    """A pool sends its tasks past the queue, straight down the pipe."""
    pool = find("multiprocessing.pool", "Pool._setup_queues")
    stock_setup = pool.Pool._setup_queues

    @functools.wraps(stock_setup)
    def _setup_queues(self: Any) -> None:
        stock_setup(self)
        writer = getattr(self._quick_put, "__self__", None)
        lane = getattr(writer, _LANE, None)
        if writer is None or lane is None:
            return

        def put(task: object) -> None:
            if is_stock(getattr(connection, "_ForkingPickler", None)):
                writer.send_bytes(_transport.dumps(lane, task))
            else:
                writer.send(task)

        self._quick_put = put

    pool.Pool._setup_queues = _setup_queues
