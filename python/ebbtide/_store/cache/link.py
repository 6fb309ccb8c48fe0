"""A cache's way to its store, which outlasts any one keeper and travels to other processes."""

from __future__ import annotations

import multiprocessing
import os
import pickle
from typing import Any

import _ebbtide_hooks
from ebbtide._errors import Error
from ebbtide._native import Cache, Store
from ebbtide._process import notices
from ebbtide._store import connect
from ebbtide._store.cache import keys
from ebbtide._transport.backoff import Backoff

# How long a program waits for a keeper that does not answer, before it does without.
_CONNECT_SECONDS = 1.0


class Link:
    def __init__(self, name: str | None, limit_bytes: int | None, store: Store | None) -> None:
        self.name, self.limit_bytes = name, limit_bytes
        self._key = os.urandom(16) if name is None else keys.digest(("cache", name))
        self._owner_pid, self._first_store_id = os.getpid(), 0
        # `None` stands for the one that `connect()` gives. Another process gets it as a pickle.
        self._store: Store | bytes | None = store
        self._cache: Cache | None = None
        self._backoff = Backoff()
        # A spawned worker runs the main module again, and what that makes is seldom used.
        self._is_remade = getattr(multiprocessing.current_process(), "_inheriting", False)
        if not self._is_remade:
            self.cache()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker never sees this handle, and its parent may never use it.
        self._drop_if_dead()
        store = pickle.dumps(self._store) if isinstance(self._store, Store) else self._store
        return self.__dict__ | {"_store": store, "_cache": None, "_backoff": Backoff()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def twin(self) -> Link:
        """Another with the same settings, which is the same cache only if it has a name."""
        store = self._store
        return Link(
            self.name, self.limit_bytes, pickle.loads(store) if isinstance(store, bytes) else store
        )

    def cache(self) -> Cache | None:
        """`None` while there is no store."""
        cache = self._cache
        if cache is not None and cache.has_keeper:
            return cache
        self._drop_if_dead()
        if not self._backoff.begin():
            return None
        try:
            self._cache = cache = self._open()
        except Error as error:
            self._backoff.fail()
            notices.warn_once("cache", f"loading every sample, with no cache: {error}")
            return None
        self._backoff.succeed()
        return cache

    def clear(self) -> None:
        self._drop_if_dead()
        try:
            cache = self._cache = self._cache or self._open()
        except Error:
            # The store may only be stopped, and serve the old entries later.
            if self.name is not None:
                raise
            self._key = os.urandom(16)
        else:
            cache.clear()

    def _drop_if_dead(self) -> None:
        cache = self._cache
        if cache is not None and not cache.has_keeper:
            self._cache = None
            cache.wind_down()

    def _open(self) -> Cache:
        if self._is_remade and self.name is None:
            self._is_remade = False
            notices.warn(
                "this worker has made a cache of its own, by importing the main module. To share "
                "one, keep it in the data set, or give it a name."
            )
        store = pickle.loads(self._store) if isinstance(self._store, bytes) else self._store
        if store is None:
            store = connect.join(os.environ.get(connect.SOCKET_VARIABLE) or None, _CONNECT_SECONDS)
        # The owner may never use the cache again, and so not open it in a store that has replaced
        # its first. It must still last from one epoch's workers to the next's.
        is_owner = os.getpid() == self._owner_pid
        root_pid = None if is_owner or store._id == self._first_store_id else self._owner_pid
        cache = Cache(store, self._key, self.name is not None, root_pid, self.limit_bytes)
        if is_owner:
            _ebbtide_hooks.report("opened a cache")
            self._first_store_id = store._id
        if self._store is not None:
            self._store = cache.store
        return cache
