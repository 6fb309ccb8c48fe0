"""The exceptions."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Error(Exception):
    """The base of all of ebbtide's errors."""


class Holder(NamedTuple):
    """Something that keeps objects in a store's memory.

    Its `kind` is "process", "in_transit" or "stored". Only a process has a pid and a label.
    """

    kind: str
    pid: int | None
    label: str | None
    bytes: int
    objects: int


class StoreFull(Error):
    """A limit was hit, and no room appeared in time.

    `limit` names it, and `limit_size` is its figure: in bytes, or a count. `wanted_bytes` is the
    size of the block if one was wanted, and `room_bytes` what the limit left. `holders` are those
    that hold the most, largest first.

    The limits on memory are "store", "tenant", "pool", "container", "machine", "headroom" (one of
    those two), "kernel", "process", "arena", "file_size" and "name_bytes". Those on counts are
    "objects", "names", "holds" and "members".
    """

    def __init__(
        self,
        message: str = "",
        limit: str | None = None,
        limit_size: int | None = None,
        wanted_bytes: int | None = None,
        room_bytes: int = 0,
        holders: Iterable[tuple[Any, ...]] = (),
    ) -> None:
        super().__init__(message)
        self.limit, self.limit_size = limit, limit_size
        self.wanted_bytes, self.room_bytes = wanted_bytes, room_bytes
        self.holders = [Holder(*holder) for holder in holders]


class ObjectGone(Error):
    """The object has been freed, or belongs to another store."""


class StoreGone(Error):
    """The store is missing, dead or closed."""


class AccessDenied(Error):
    """The store refuses this process."""


class ProtocolError(Error):
    """The other side speaks another version, or sent nonsense."""


class InvalidInput(Error, ValueError):
    """A bad size, name, shape or other argument."""


class MissingName(KeyError):
    """Raised by a private store, where the likeliest cause is that the name is in another."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} is not in this job's private store. Programs that start side by "
            "side each have their own, unless they meet through `ebbtide run` or `ebbtide serve`."
        )


# Tracebacks and pickles use the public names.
for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = "ebbtide"
