"""Connecting, and the job's own store."""

import operator
import os
from typing import Any

import _ebbtide_hooks
from ebbtide import _native
from ebbtide._errors import InvalidInput
from ebbtide._native import Ref, Store
from ebbtide._process import job

SOCKET_VARIABLE = "EBBTIDE_SOCKET"

_default: Store | None = None


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    limit: int | str | None = None,
    retain: float | str | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    spill_limit: int | str | None = None,
) -> Store:
    """Connects to a store.

    With no arguments, that is the store at EBBTIDE_SOCKET if it is set, and otherwise the job's
    private store, which is started if need be. With a `socket`, it is the store served there.

    A `limit` (bytes, or text such as "512MiB") or `retain` (how long freed memory stays warm:
    seconds, "30s" or "forever") starts a new private store. So does a `spill_dir`, to which that
    store then moves objects when it is full, up to `spill_limit`.
    """
    global _default
    if any(setting is not None for setting in (limit, retain, spill_dir, spill_limit)):
        if socket is not None:
            raise InvalidInput(
                "limit, retain and spilling are for a new private store: give no socket"
            )
        retain = None if retain is None else str(retain)
        directory = None if spill_dir is None else os.fsencode(os.path.expanduser(spill_dir))
        return _native.start_store(
            job.launcher(), size_text(limit), retain, directory, size_text(spill_limit)
        )
    if socket is not None:
        return join(socket)
    store = join(os.environ.get(SOCKET_VARIABLE) or None)
    if _default is not None and not _default._is_usable:
        _default = None
    return store


def join(socket: str | bytes | os.PathLike[str] | None, timeout: float = 10.0) -> Store:
    """The store at `socket`, or else the job's own."""
    path = None if socket is None else os.fsencode(socket)
    if path is not None and (not path or b"\0" in path):
        raise InvalidInput(f"{socket!r:.200} is not a socket's path")
    return _native.connect(path, job.launcher(), timeout)


def size_text(size: Any) -> str | None:
    if size is None or isinstance(size, str):
        return size
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    try:
        return str(operator.index(size))
    except TypeError:
        raise InvalidInput(
            f"{size!r:.200} is not a size. Give bytes, or text like '512MiB'."
        ) from None


def default_store() -> Store:
    global _default
    if _default is None:
        _default = connect()
    return _default


def put(
    value: object,
    *,
    name: str | None = None,
    ttl: float | None = None,
    timeout: float | None = 10.0,
) -> Ref:
    """`Store.put` on the store that `connect()` gives."""
    return default_store().put(value, name=name, ttl=ttl, timeout=timeout)


def get(
    key: Ref | str, /, *, writable: bool = False, pinned: bool = False, timeout: float | None = 0.0
) -> Any:
    """`Store.get` on the store that `connect()` gives."""
    return default_store().get(key, writable=writable, pinned=pinned, timeout=timeout)


def install() -> None:
    """Does what `ebbtide run` does, for this process and its descendants.

    Loaders, queues and pools that are created afterwards send their arrays through the store.
    It may be called before or after importing a framework, and more than once.
    """
    job.current()
    _ebbtide_hooks.install()
