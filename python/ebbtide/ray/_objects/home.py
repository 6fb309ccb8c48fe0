"""Where an object is, and the way to its agent."""

import functools
from typing import Any, NamedTuple

import ray

from ebbtide._errors import StoreGone
from ebbtide.ray._objects.calls import NAMESPACE


class Home(NamedTuple):
    """One agent. Its successor on the same node has another name."""

    name: str
    node_id: str

    def __str__(self) -> str:
        return f"the store on node {self.node_id[:8]}"

    def key(self, number: int) -> str:
        """The name of the object that was put with the token of that number."""
        return f"{self.name}/{number}"


class Place(NamedTuple):
    home: Home
    tenant: str
    key: str
    nbytes: int


@functools.lru_cache(4096)
def agent_at(home: Home) -> Any:
    try:
        return ray.get_actor(home.name, NAMESPACE)
    except ValueError:
        raise StoreGone(f"{home} has been lost, with its objects") from None
