"""Opens a lane for each of a framework's queues, and keeps the job connected to a store."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ebbtide._errors import Error, StoreGone
from ebbtide._native import Store
from ebbtide._process.notices import warn_once
from ebbtide._store import connect
from ebbtide._transport.backoff import Backoff
from ebbtide._transport.lane import Lane

# How long a program waits for a keeper that does not answer, before it does without.
_CONNECT_SECONDS = 1.0


class _Connection:
    def __init__(self) -> None:
        self._store: Store | None = None
        # The path of the served store that the job has used. It waits for that one to come back.
        self.socket: bytes | None = None
        self._backoff = Backoff()
        self._failure = ""

    def store(self) -> Store:
        store = self._store
        if store is not None and store._is_usable:
            return store
        if store is not None:
            self._store = None
            warn_once("keeper", "the store's keeper has exited. The job goes on, and reconnects.")
        if not self._backoff.begin():
            raise StoreGone(self._failure)
        try:
            store = self._store = self._connect()
        except Error as error:
            self._failure = str(error)
            self._backoff.fail()
            raise
        self._backoff.succeed()
        return store

    def _connect(self) -> Store:
        socket = self.socket or os.environb.get(connect.SOCKET_VARIABLE.encode()) or None
        try:
            store = connect.join(socket, _CONNECT_SECONDS)
        except StoreGone as error:
            if socket is None or self.socket:
                raise
            # The variable may have come along from another machine.
            store, socket = connect.join(None, _CONNECT_SECONDS), None
            warn_once("local", f"using a private store, since there is {error}")
        self.socket = socket
        return store


_connection = _Connection()
_this_thread = threading.local()

connected_store = _connection.store


@contextlib.contextmanager
def carrying_tensors() -> Iterator[None]:
    """Marks the queues that this thread creates meanwhile as a loader's own."""
    # The pid, because the loader also forks its workers meanwhile.
    _this_thread.loader_pid = os.getpid()
    try:
        yield
    finally:
        _this_thread.loader_pid = None


def open_lane(worker_executable: Any) -> Lane | None:
    """`None` if the queue has to do without for good."""
    if os.fsdecode(worker_executable) != sys.executable:
        return None  # That interpreter may not have ebbtide.
    lane = Lane(connected_store, getattr(_this_thread, "loader_pid", None) == os.getpid())
    try:
        lane.open()
    except Error as error:
        warn_once("unavailable", f"running without the store until it can be reached: {error}")
    return lane


def hand_over(lane: Lane) -> tuple[Any, ...]:
    """The arguments for `take_over` in a process that is being spawned."""
    return _connection.socket, lane.carries_tensors, *lane.hand_over()


def take_over(socket: bytes | None, carries_tensors: bool, *handed: Any) -> Lane:
    _connection.socket = _connection.socket or socket
    lane = Lane(connected_store, carries_tensors)
    lane.take_over(*handed)
    return lane
