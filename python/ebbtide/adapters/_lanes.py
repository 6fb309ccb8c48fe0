"""Opens a lane for each of a framework's queues, and hands it to other processes."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import spawn
from typing import Any

from ebbtide import _connect, _picklers
from ebbtide._errors import Error, StoreGone
from ebbtide._native import Scope, Store
from ebbtide._notices import warn_once
from ebbtide._transport import Lane

_store: Store | None = None
_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
_this_thread = threading.local()


def connected_store() -> Store:
    global _store
    if _store is None or not _store._is_usable:
        try:
            _store = _connect.connect()
        except StoreGone as error:
            if not os.environ.get(_connect.SOCKET_VARIABLE):
                raise
            # The variable may have come along from another machine.
            _store = _connect.connect_to_job()
            warn_once("local", f"using a private store, since there is {error}")
    return _store


@contextlib.contextmanager
def carrying_tensors() -> Iterator[None]:
    """Marks the queues that this thread creates meanwhile as a loader's own."""
    # The pid, because the loader also forks its workers meanwhile.
    _this_thread.loader_pid = os.getpid()
    try:
        yield
    finally:
        _this_thread.loader_pid = None


def open_lane() -> Lane | None:
    """`None` if the queue has to do without."""
    if os.fsdecode(spawn.get_executable()) != sys.executable:
        return None  # That interpreter may not have ebbtide.
    pickler = sys.modules["multiprocessing.queues"]._ForkingPickler
    if not _picklers.is_stock(getattr(pickler, "stands_for", pickler)):
        warn_once("pickler", "running without the store: multiprocessing's pickler was changed")
        return None
    try:
        scope = Scope(connected_store())
    except Error as error:
        warn_once("unavailable", f"running without the store: {error}")
        return None
    return _listed(scope, getattr(_this_thread, "loader_pid", None) == os.getpid())


def _listed(scope: Scope, carries_tensors: bool) -> Lane:
    lane = Lane(scope, carries_tensors=carries_tensors)
    _lanes.add(lane)
    return lane


def hand_over(lane: Lane) -> tuple[Any, ...] | None:
    """The arguments for `take_over` in a process that is being spawned."""
    try:
        return *lane.scope.issue(), lane.carries_tensors
    except Error:
        return None


def take_over(whereabouts: tuple[int, bytes], ticket: bytes, carries_tensors: bool) -> Lane | None:
    try:
        return _listed(Scope.redeem(whereabouts, ticket), carries_tensors)
    except Error as error:
        warn_once("unavailable", f"running without the store: {error}")
        return None


def open_lanes() -> list[Lane]:
    # One step of the interpreter, since other threads add and drop lanes.
    return [lane for ref in list(_lanes.data) if (lane := ref())]  # type: ignore[attr-defined]
