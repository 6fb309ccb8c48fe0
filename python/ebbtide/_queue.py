"""`ebbtide.Queue`."""

from __future__ import annotations

import contextlib
import pickle
import queue
import time
from multiprocessing.context import assert_spawning
from types import GenericAlias
from typing import Any

from ebbtide import _connect
from ebbtide._arrivals import Arrival
from ebbtide._native import Channel, Store
from ebbtide._picklers import ForkingPickler
from ebbtide._transport import Lane, Parcel

_MEMORY_TIMEOUT = 10.0


class Queue:
    """Behaves as `multiprocessing.Queue`, through shared memory.

    What `get` returns is the receiver's own, and writable. There is no feeder thread: `put`
    has copied the value when it returns, and raises any pickling error itself. In a full store
    it waits for its `timeout`, or 10 s if that is None, and then raises StoreFull.
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, maxsize: int = 0, *, store: Store | None = None) -> None:
        store = _connect.default_store() if store is None else store
        self._attach(Channel(store, maxsize if maxsize > 0 else None))

    def _attach(self, channel: Channel) -> None:
        lane = Lane(channel.scope, carries_tensors=True, falls_back=False)
        lane.is_resumable = channel.can_spill
        self._ends: tuple[Channel, Lane] | None = channel, lane
        # Messages that this handle has taken, but could not fetch the parts of.
        self._stalled: list[Arrival] = []

    def _open_ends(self) -> tuple[Channel, Lane]:
        ends = self._ends
        if ends is None:
            raise ValueError(f"Queue {self!r} is closed")
        return ends

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        channel, lane = self._open_ends()
        wait = _wait(block, timeout)
        started = 0.0 if wait is None else time.monotonic()
        is_sent = channel.put_plain(obj, wait)
        if is_sent is None:
            parcel = Parcel(lane, 5, _MEMORY_TIMEOUT if wait is None else _left(wait, started))
            try:
                stream = parcel.pack(obj)
                is_sent = channel.put_pickle(stream, parcel.tickets, wait and _left(wait, started))
            finally:
                parcel.cancel()
        if not is_sent:
            raise queue.Full

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        # Kept to the end: the pickle's tickets last only while the queue does.
        channel, lane = self._open_ends()
        if self._stalled and (arrival := self._take_stalled()):
            return self._load(arrival)
        message = channel.get(_wait(block, timeout))
        if message is None:
            raise queue.Empty
        value, is_pickle = message
        if not is_pickle:
            return value
        return self._load(Arrival(value)) if lane.is_resumable else pickle.loads(value)

    def _load(self, arrival: Arrival) -> Any:
        try:
            return arrival.load()
        finally:
            if arrival.is_stalled:
                self._stalled.append(arrival)

    def _take_stalled(self) -> Arrival | None:
        # Another thread may empty the list at any moment.
        with contextlib.suppress(IndexError):
            while not (arrival := self._stalled.pop(0)).is_ours:
                pass
            return arrival
        return None

    def put_nowait(self, obj: object) -> None:
        self.put(obj, False)

    def get_nowait(self) -> Any:
        return self.get(False)

    def qsize(self) -> int:
        return len(self._open_ends()[0]) + sum(arrival.is_ours for arrival in self._stalled)

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return not self._open_ends()[0].has_room()

    def close(self) -> None:
        """Ends this handle. What it has put stays for the others."""
        self._ends = None
        self._stalled.clear()

    def join_thread(self) -> None:
        """Does nothing, since there is no feeder thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing, since there is no feeder thread."""

    def __reduce__(self) -> tuple[Any, ...]:
        assert_spawning(self)
        return _hand_over(self)


def _wait(block: bool, timeout: float | None) -> float | None:
    if not block:
        return 0.0
    return timeout if timeout is None else max(timeout, 0.0)


def _left(wait: float, started: float) -> float:
    return max(started + wait - time.monotonic(), 0.0)


def _hand_over(sent: Queue) -> tuple[Any, ...]:
    own = "_ends", "_stalled"
    attributes = {name: value for name, value in vars(sent).items() if name not in own}
    return _take_over, (type(sent), sent._open_ends()[0].issue()), attributes


def _take_over(kind: type[Queue], tickets: tuple[Any, ...]) -> Queue:
    received = kind.__new__(kind)
    received._attach(Channel.redeem(*tickets))
    return received


ForkingPickler.register(Queue, _hand_over)
