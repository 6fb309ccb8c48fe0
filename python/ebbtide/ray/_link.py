"""This process's link to the agent and the store on its own node."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from ebbtide._connect import connect
from ebbtide._errors import InvalidInput, StoreGone
from ebbtide._native import Store
from ebbtide.ray import _registry
from ebbtide.ray._agent import Home, Place, agent_at
from ebbtide.ray._calls import SILENCE_SECONDS, result
from ebbtide.ray._claims import Ticket
from ebbtide.ray._server import DEFAULT_TENANT

T = TypeVar("T")

TENANT_VARIABLE = "EBBTIDE_RAY_TENANT"
MOST_LEASES = 32

_link: "Link | None" = None


def current_tenant() -> str:
    return os.environ.get(TENANT_VARIABLE) or DEFAULT_TENANT


class Link:
    def __init__(self, whereabouts: tuple[str, str]) -> None:
        self.whereabouts = whereabouts
        self.home: Home
        self.home, self._sockets = _registry.ask("agent_on", whereabouts[0])
        self._agent = agent_at(self.home)
        self._stores: dict[str, Store] = {}
        self._leases: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._batch = 2
        self._lock = threading.Lock()

    def store(self, tenant: str) -> Store:
        if tenant not in self._stores:
            if tenant not in self._sockets:
                raise InvalidInput(
                    f"there is no tenant {tenant!r}. The job has: {', '.join(self._sockets)}"
                )
            self._stores[tenant] = connect(self._sockets[tenant])
        return self._stores[tenant]

    def lease(self, tenant: str) -> tuple[str, Any]:
        """A key and its token."""
        with self._lock:
            if self._leases[tenant]:
                return self._leases[tenant].pop()
        self._batch = min(2 * self._batch, MOST_LEASES)
        leases: list[tuple[str, Any]] = self._call("lease", tenant, self._batch)
        with self._lock:
            self._leases[tenant] += leases[1:]
        return leases[0]

    def keep(self, ticket: Ticket, output: int) -> Callable[[], tuple[str, Any]]:
        """Asks for a block's key and token, and returns the way to wait for them."""
        future = self._agent.keep.remote(ticket, output)
        return lambda: result(future, str(self.home))

    def pull(self, place: Place, timeout: float | None) -> None:
        future = self._agent.pull.remote(place, timeout)
        # A large copy may take any time, so long as the agent answers meanwhile.
        while not ray.wait([future], timeout=SILENCE_SECONDS / 3)[0]:
            self._call("stats")
        result(future, str(self.home))

    def is_alive(self) -> bool:
        try:
            self._call("stats")
        except StoreGone:
            return False
        return True

    def _call(self, method: str, *arguments: object) -> Any:
        return result(getattr(self._agent, method).remote(*arguments), str(self.home))


def with_link(action: Callable[[Link], T]) -> T:
    """Does `action`, and again with a new agent if the node's own turns out to be lost."""
    global _link
    if not ray.is_initialized():
        raise StoreGone("this process is not in a Ray job. Call ebbtide.ray.init() in the driver.")
    context = ray.get_runtime_context()
    whereabouts = context.get_node_id(), context.get_job_id()
    link = _link
    if link is not None and link.whereabouts == whereabouts:
        try:
            return action(link)
        # An unknown tenant may be one that a later `init` has named.
        except (StoreGone, InvalidInput):
            if link.is_alive():
                raise
    _link = None
    _link = link = Link(whereabouts)
    return action(link)
