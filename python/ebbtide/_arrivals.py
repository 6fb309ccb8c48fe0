"""Unpickling a message whose parts may be on disk, such that a failure loses nothing.

Fetching a part can run out of memory or be interrupted. By then the message has left its queue
and the earlier parts' tickets are used up, so the receiver keeps those for its next try.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ebbtide import _forks
from ebbtide._errors import ObjectGone, ProtocolError, StoreGone

_current: ContextVar[Arrival | None] = ContextVar("arrival", default=None)


class Arrival:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._lineage = _forks.lineage
        self.redeemed: dict[bytes, Any] = {}
        # Whether the last `load` failed for a reason that may pass.
        self.is_stalled = False

    @property
    def is_ours(self) -> bool:
        """A forked child leaves the message to its parent."""
        return self._lineage == _forks.lineage

    def load(self) -> Any:
        self.is_stalled = False
        token = _current.set(self)
        try:
            return pickle.loads(self._stream)
        finally:
            _current.reset(token)


def redeem(function: Callable[[Any, bytes], Any], whereabouts: Any, ticket: bytes) -> Any:
    """Calls `function`, unless an earlier try at this message has."""
    arrival = _current.get()
    if arrival is None:
        return function(whereabouts, ticket)
    if ticket not in arrival.redeemed:
        try:
            arrival.redeemed[ticket] = function(whereabouts, ticket)
        except BaseException as error:
            arrival.is_stalled = not isinstance(error, ObjectGone | ProtocolError | StoreGone)
            raise
    return arrival.redeemed[ticket]
