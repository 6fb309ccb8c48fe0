"""This process's link to the agent and the store on its own node."""

import os
from collections.abc import Callable
from typing import TypeVar

import ray

from ebbtide._errors import InvalidInput, StoreGone
from ebbtide._native import Store
from ebbtide._store.connect import connect
from ebbtide.ray._objects import registry
from ebbtide.ray._objects.calls import SILENCE_SECONDS, Silent, result
from ebbtide.ray._objects.home import Home, Place, agent_at
from ebbtide.ray._objects.server import DEFAULT_TENANT

T = TypeVar("T")

TENANT_VARIABLE = "EBBTIDE_RAY_TENANT"

_link: "Link | None" = None


def current_tenant() -> str:
    return os.environ.get(TENANT_VARIABLE) or DEFAULT_TENANT


class Link:
    def __init__(self, whereabouts: tuple[str, str]) -> None:
        self.whereabouts = whereabouts
        self.home: Home
        self.home, self._sockets = registry.ask("agent_on", whereabouts[0])
        self._agent = agent_at(self.home)
        self._stores: dict[str, Store] = {}

    def store(self, tenant: str) -> Store:
        if tenant not in self._stores:
            if tenant not in self._sockets:
                raise InvalidInput(
                    f"there is no tenant {tenant!r}. The job has: {', '.join(self._sockets)}"
                )
            self._stores[tenant] = connect(self._sockets[tenant])
        return self._stores[tenant]

    def pull(self, place: Place, timeout: float | None) -> None:
        def send() -> object:
            future = self._agent.pull.remote(place, timeout)
            # A large copy may take any time, so long as the agent answers meanwhile.
            while not ray.wait([future], timeout=SILENCE_SECONDS / 3)[0]:
                self._ping()
            return future

        result(send, str(self.home), None)

    def is_alive(self) -> bool:
        try:
            self._ping()
        except StoreGone as error:
            return isinstance(error, Silent)
        return True

    def _ping(self) -> None:
        result(self._agent.ping.remote, str(self.home))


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
        except (StoreGone, InvalidInput) as error:
            if isinstance(error, Silent) or link.is_alive():
                raise
    _link = None
    _link = link = Link(whereabouts)
    return action(link)
