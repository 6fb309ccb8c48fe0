"""Patching the `Pool` of multiprocessing, and of the libraries that have copied it."""

import functools
from collections.abc import Callable
from typing import Any

from ebbtide._transport.lane import Lane
from ebbtide.adapters import _backlogs
from ebbtide.adapters._queues import lane_of, sending

HOOKS = "Pool._setup_queues", "IMapIterator._set", "IMapUnorderedIterator._set"

_PAUSE_SECONDS = 0.02


def patch(module: Any, dumps: Callable[[Lane, object], Any]) -> None:
    _send_tasks_through_lane(module.Pool, dumps)
    _backlogs.pace_iterator(module.IMapIterator)
    _backlogs.pace_iterator(module.IMapUnorderedIterator)
    # Only speed depends on this.
    if hasattr(module.Pool, "_wait_for_updates") and hasattr(module, "wait"):
        _calm_worker_handler(module.Pool, module.wait)


def _send_tasks_through_lane(pool: Any, dumps: Callable[[Lane, object], Any]) -> None:
    """A pool sends its tasks past the queue, straight down the pipe."""
    stock_setup = pool._setup_queues

    def send(writer: Any, lane: Lane, task: object) -> None:
        outer, sending.lane = sending.lane, lane
        try:
            writer.send_bytes(dumps(lane, task))
        finally:
            sending.lane = outer

    @functools.wraps(stock_setup)
    def _setup_queues(self: Any) -> None:
        stock_setup(self)
        writer = getattr(self._quick_put, "__self__", None)
        if (lane := lane_of(writer)) is not None:
            self._quick_put = functools.partial(send, writer, lane)

    pool._setup_queues = _setup_queues


def _calm_worker_handler(pool: Any, wait: Any) -> None:
    """The thread that replaces dead workers spins, with the GIL, while any result is unread.

    Now it pauses after a result has woken it. A death or a `close` still wakes it at once.
    """
    stock_wait = pool._wait_for_updates

    def _wait_for_updates(sentinels: list[Any], change_notifier: Any, timeout: Any = None) -> None:
        wait(sentinels, timeout)
        urgent = [one for one in sentinels if type(one) is int or one is change_notifier._reader]
        stock_wait(urgent, change_notifier, _PAUSE_SECONDS)

    pool._wait_for_updates = staticmethod(_wait_for_updates)
