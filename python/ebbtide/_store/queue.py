"""`ebbtide.Queue`."""

from __future__ import annotations

import contextlib
import operator
import pickle
import queue
import time
from multiprocessing.context import assert_spawning
from types import GenericAlias
from typing import Any

from ebbtide._errors import InvalidInput
from ebbtide._native import Arrival, Channel, Store
from ebbtide._process import forks
from ebbtide._store.connect import default_store
from ebbtide._transport.parcel import Message, is_built_in
from ebbtide._transport.picklers import ForkingPickler

_MOST_MESSAGES = 2**63 - 1


class Queue:
    """Behaves as `multiprocessing.Queue`, through shared memory.

    What `get` returns is the receiver's own, and writable. There is no feeder thread: `put`
    has copied the value when it returns, and raises any pickling error itself. In a full store
    it waits for its `timeout`, or 10 s if that is None, and then raises StoreFull.
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, maxsize: int = 0, *, store: Store | None = None) -> None:
        if (maxsize := operator.index(maxsize)) > _MOST_MESSAGES:
            raise InvalidInput(f"maxsize can be at most {_MOST_MESSAGES}. Give 0 for no limit.")
        store = default_store() if store is None else store
        self._attach(Channel(store, maxsize if maxsize > 0 else None))

    def _attach(self, channel: Channel) -> None:
        self._channel: Channel | None = channel
        # Messages that this handle has taken, but could not fetch the parts of. Each has the
        # lineage of its process, since a forked child leaves them to its parent.
        self._stalled: list[tuple[int, Arrival]] = []

    def _open_channel(self) -> Channel:
        channel = self._channel
        if channel is None:
            raise ValueError(f"Queue {self!r} is closed")
        return channel

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Adds a copy of `obj`. Raises `queue.Full` if `maxsize` are still waiting in time."""
        channel, wait = self._open_channel(), _wait(block, timeout)
        started = 0.0 if wait is None else time.monotonic()
        is_sent = channel.put_plain(obj, wait)
        if is_sent is None:
            parts = [pickle.dumps(obj, 5)] if is_built_in(obj) else Message().split(obj)
            is_sent = channel.put_parts(parts, wait and _left(wait, started))
        if not is_sent:
            raise queue.Full

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Takes the oldest value. Raises `queue.Empty` if none comes in time."""
        # Kept to the end: a message's tickets last only while the queue does.
        channel, wait = self._open_channel(), _wait(block, timeout)
        if self._stalled and (arrival := self._take_stalled()):
            return self._load(arrival, wait)
        started = time.monotonic() if wait else 0.0
        message = channel.get(wait)
        if message is None:
            raise queue.Empty
        value, is_arrival = message
        return self._load(value, wait and _left(wait, started)) if is_arrival else value

    def _load(self, arrival: Arrival, wait: float | None) -> Any:
        lineage = forks.lineage
        try:
            arrival.fetch(wait)
        finally:
            if arrival.is_stalled:
                self._stalled.append((lineage, arrival))
        return arrival.load()

    def _take_stalled(self) -> Arrival | None:
        # Another thread may empty the list at any moment.
        with contextlib.suppress(IndexError):
            while (stalled := self._stalled.pop(0))[0] != forks.lineage:
                pass
            return stalled[1]
        return None

    def put_nowait(self, obj: object) -> None:
        """As `put`, without waiting."""
        self.put(obj, False)

    def get_nowait(self) -> Any:
        """As `get`, without waiting."""
        return self.get(False)

    def qsize(self) -> int:
        """Returns how many values are waiting."""
        return len(self._open_channel()) + sum(of == forks.lineage for of, _ in self._stalled)

    def empty(self) -> bool:
        """Whether no value is waiting."""
        return self.qsize() == 0

    def full(self) -> bool:
        """Whether `maxsize` values are waiting."""
        return not self._open_channel().has_room()

    def close(self) -> None:
        """Ends this handle. What it has put stays for the others."""
        self._channel = None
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
    own = "_channel", "_stalled"
    attributes = {name: value for name, value in vars(sent).items() if name not in own}
    return _take_over, (type(sent), sent._open_channel().issue()), attributes


def _take_over(kind: type[Queue], tickets: tuple[Any, ...]) -> Queue:
    received = kind.__new__(kind)
    received._attach(Channel.redeem(*tickets))
    return received


ForkingPickler.register(Queue, _hand_over)
