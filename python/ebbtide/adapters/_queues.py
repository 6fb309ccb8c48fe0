"""Patching the queues of multiprocessing, and of the libraries that have copied them."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from ebbtide._store import connect
from ebbtide._transport.lane import Lane
from ebbtide.adapters import _lanes

# Both ends of a queue's pipe carry its lane, so that it lasts as long as either.
_LANE = "_ebbtide_lane"


class _Sending(threading.local):
    """The lane of the queue that this thread is pickling for."""

    lane: Lane | None = None


sending = _Sending()


def lane_of(end: Any) -> Lane | None:
    return getattr(end, _LANE, None)


class _EndWithLane:
    """Pickles a pipe's end together with its lane."""

    def __init__(self, end: Any, lane: Lane) -> None:
        self._arguments = end, _lanes.hand_over(lane)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin_lane, self._arguments


def _rejoin_lane(end: Any, handed: tuple[Any, ...]) -> Any:
    connect.install()
    setattr(end, _LANE, _lanes.take_over(*handed))
    return end


def _open_lanes_in(kind: Any, open_lane: Callable[[], Lane | None]) -> None:
    stock_init = kind.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        lane = open_lane()
        setattr(self._reader, _LANE, lane)
        setattr(self._writer, _LANE, lane)

    kind.__init__ = __init__


def open_lanes_in(queues: Any, open_lane: Callable[[], Lane | None]) -> None:
    """Gives each new `Queue` and `SimpleQueue` of a module a lane."""
    _open_lanes_in(queues.Queue, open_lane)
    _open_lanes_in(queues.SimpleQueue, open_lane)


def _hand_lanes_over_in(kind: Any) -> None:
    stock_getstate = kind.__getstate__

    @functools.wraps(stock_getstate)
    def __getstate__(self: Any) -> tuple[Any, ...]:
        state: tuple[Any, ...] = stock_getstate(self)
        lane = lane_of(self._writer)
        if lane is None:
            return state
        return tuple(_EndWithLane(item, lane) if item is self._writer else item for item in state)

    kind.__getstate__ = __getstate__


def send_through_lanes(queues: Any) -> None:
    """Sets `sending.lane` wherever a module's `Queue` and `SimpleQueue` pickle."""
    stock_feed, stock_put = queues.Queue._feed, queues.SimpleQueue.put

    @functools.wraps(stock_feed)
    def _feed(buffer: Any, notempty: Any, send_bytes: Any, *rest: Any) -> None:
        sending.lane = lane_of(getattr(send_bytes, "__self__", None))
        stock_feed(buffer, notempty, send_bytes, *rest)

    @functools.wraps(stock_put)
    def put(self: Any, obj: Any) -> None:
        outer, sending.lane = sending.lane, lane_of(self._writer)
        try:
            stock_put(self, obj)
        finally:
            sending.lane = outer

    _hand_lanes_over_in(queues.Queue)
    _hand_lanes_over_in(queues.SimpleQueue)
    queues.Queue._feed = staticmethod(_feed)
    queues.SimpleQueue.put = put
