"""A queue's way through the store, which outlasts any one keeper.

The process that creates a lane owns it, and keeps a store's files open for as long as the lane has
messages in that store. So a receiver can always get at them. When the keeper dies, messages go
through the pipe. That tells the owner to open a scope in the next store, and the others use that
scope only once they see that the owner has it.
"""

from __future__ import annotations

import contextlib
import multiprocessing.process
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from ebbtide._errors import Error
from ebbtide._native import Buffer, Scope, Store
from ebbtide._process import notices
from ebbtide._transport.backoff import Backoff

_WIND_DOWN_SECONDS = 0.5
_KEEPER_HAS_EXITED = "the store's keeper has exited"

_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
# The scopes of dropped lanes that children may still read from, each with those children.
_bequests: list[tuple[list[Scope], list[Any]]] = []


def _drop_spent_bequests() -> None:
    for bequest in _bequests[:]:
        scopes, children = bequest
        is_awaited = not multiprocessing.process._children.isdisjoint(children)  # type: ignore[attr-defined]
        if not (is_awaited and any(scope.wind_down() for scope in scopes)):
            with contextlib.suppress(ValueError):
                _bequests.remove(bequest)


class Lane:
    """What is never received ends with the lane."""

    def __init__(self, connect: Callable[[], Store], carries_tensors: bool) -> None:
        self._connect = connect
        # A tensor on an ordinary queue becomes shared memory, which a program may rely on.
        self.carries_tensors = carries_tensors
        # For a framework that sends even small arrays around its pipe, and counts on that.
        self.keeps_pipe_empty = False
        # Why there is no scope, while there is none.
        self.absence = "the store cannot be reached"
        # What this process's messages stood for, apart from plain pickles.
        self.sent_bytes = 0
        self._key, self._owner_pid = os.urandom(16), os.getpid()
        self._scope: Scope | None = None
        # Those of dead stores that may still have messages or spare blocks.
        self._retired: list[Scope] = []
        self._wound_down_at = 0.0
        self._backoff = Backoff()
        self._has_moved = False
        _lanes.add(self)
        _drop_spent_bequests()

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """A child that only receives holds the scope that it started with, and no later one."""
        if self._has_moved and not _is_finalizing() and self._owner_pid == os.getpid():
            scopes = [*self._retired, *filter(None, [self._scope])]
            _bequests.append((scopes, list(multiprocessing.process._children)))  # type: ignore[attr-defined]
            _drop_spent_bequests()

    def open(self) -> None:
        """For the owner, at first. After an error, the lane tries again by itself."""
        try:
            self._scope = Scope(self._connect())
        except Error as error:
            self.absence = str(error)
            raise

    def hand_over(self) -> tuple[Any, ...]:
        """The arguments for `take_over` in a process that is being spawned."""
        scope = self._scope
        return self._key, self._owner_pid, scope and scope.handle()

    def take_over(self, key: bytes, owner_pid: int, handle: tuple[bytes, int] | None) -> None:
        self._key, self._owner_pid = key, owner_pid
        try:
            self._scope = handle and Scope.attach(*handle, owner_pid)
        except Error as error:
            self.absence = str(error)

    def scope(self) -> Scope | None:
        """Where to send now."""
        if self._retired:
            self._wind_down()
        scope = self._scope
        return scope if scope is not None and scope.has_keeper else self._renew()

    def reserve(self, nbytes: int) -> Buffer | None:
        """Memory to build a batch in, which is then sent with no copy. `None` if there is none."""
        scope = self.scope()
        try:
            return scope and scope.reserve(nbytes)
        except Error:
            return None

    def _renew(self) -> Scope | None:
        scope = self._scope
        if scope is not None and not scope.has_keeper:
            self._retired.append(scope)
            self._scope, self.absence = None, _KEEPER_HAS_EXITED
        if not self._backoff.begin():
            return None
        try:
            scope = Scope.with_key(self._connect(), self._key, self._owner_pid)
        except Error as error:
            scope = None
            if self.absence != _KEEPER_HAS_EXITED:
                self.absence = str(error)
        if scope is None:
            self._backoff.fail()
            return None
        self._backoff.succeed()
        self._scope, self._has_moved = scope, True
        return scope

    def _wind_down(self) -> None:
        if (now := time.monotonic()) > self._wound_down_at + _WIND_DOWN_SECONDS:
            self._wound_down_at = now
            finished = [scope for scope in self._retired[:] if not scope.wind_down()]
            self._retired[:] = [scope for scope in self._retired if scope not in finished]


def open_lanes() -> list[Lane]:
    # One step of the interpreter, since other threads add and drop lanes.
    return [lane for ref in list(_lanes.data) if (lane := ref())]  # type: ignore[attr-defined]


def note_fallback(reason: str) -> None:
    """Called for each message that arrives with its parts in the pipe."""
    # Here rather than in each worker of each epoch, so that a user sees it once.
    notices.warn_once("fallback", f"sending arrays through the pipe, which is slower: {reason}")
    for lane in open_lanes():
        if lane._owner_pid == os.getpid():
            lane.scope()
