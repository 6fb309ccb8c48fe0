"""This process's spare tokens, fetched in batches since a call to an agent takes a millisecond."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from ebbtide.ray._objects.calls import SILENCE_SECONDS, result
from ebbtide.ray._objects.home import Home, agent_at

MOST_LEASES = 32
# An agent cannot retire while its tokens are out.
SPARE_SECONDS = 5


class Lease(NamedTuple):
    number: int
    token: Any
    # The number of the last token that came in the same call.
    batch: int


class Supply:
    """One agent's tokens: for a tenant's new objects, or with `None` blank ones."""

    def __init__(self, home: Home, tenant: str | None) -> None:
        self._home, self._tenant = home, tenant
        self._spare: deque[Lease] = deque()
        self._count = 2
        self._lock = threading.RLock()
        self._expiry: threading.Timer | None = None

    def take(self) -> Lease:
        with self._lock:
            if not self._spare:
                self._refill()
            return self._spare.popleft()

    def take_after(self, earlier: Lease) -> Lease:
        """One from a later call than `earlier`."""
        with self._lock:
            if not self._spare or self._spare[-1].batch <= earlier.batch:
                self._refill()
            return self._spare.pop()

    def _refill(self) -> None:
        self._count = min(2 * self._count, MOST_LEASES)
        # On another thread, since this one may be inside Ray's pickler, which is not reentrant.
        with ThreadPoolExecutor(1) as thread:
            tokens = thread.submit(self._fetch).result()
        self._spare += (Lease(number, token, tokens[-1][0]) for number, token in tokens)
        if self._expiry:
            self._expiry.cancel()
        self._expiry = threading.Timer(SPARE_SECONDS, self._expire)
        self._expiry.daemon = True
        self._expiry.start()

    def _fetch(self) -> Any:
        # A value that is being returned has no other way out, so it waits for a stalled agent.
        seconds = SILENCE_SECONDS if self._tenant else None
        call = partial(agent_at(self._home).lease.remote, self._tenant, self._count)
        return result(call, str(self._home), seconds)

    def _expire(self) -> None:
        with self._lock:
            self._spare.clear()
            self._count = 2


_supplies: dict[tuple[Home, str | None], Supply] = {}


def supply(home: Home, tenant: str | None = None) -> Supply:
    return _supplies.setdefault((home, tenant), Supply(home, tenant))
