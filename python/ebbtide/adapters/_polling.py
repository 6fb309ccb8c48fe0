"""A quicker `Connection.poll`, which a loader calls for each batch and an executor twice a task."""

import functools
import select
from typing import Any


def patch(connection: Any) -> None:
    """Stock builds a selector each time, which takes as long as carrying a message does."""
    stock, wait = connection.Connection._poll, connection.wait
    poll = getattr(select, "poll", None)
    # gevent and eventlet replace or remove it, before this or after.
    if getattr(poll, "__module__", None) != "select":
        return

    @functools.wraps(stock)
    def _poll(self: Any, timeout: float | None) -> bool:
        if connection.wait is not wait or getattr(select, "poll", None) is not poll:
            return bool(stock(self, timeout))
        poller = select.poll()
        poller.register(self, select.POLLIN)
        return bool(poller.poll(None if timeout is None else max(timeout, 0) * 1000))

    connection.Connection._poll = _poll
