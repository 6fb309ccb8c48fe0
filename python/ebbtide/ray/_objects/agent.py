"""The actor that keeps a node's store, and moves objects between the nodes.

An object is an array of bytes in the store, named by a key. Every ref carries a token of it. When
Ray finds the last out of scope, the agent deletes the name, and so do the agents that made a copy.
A call whose connection broke is sent again, so each can be repeated.
"""

import asyncio
import contextlib
import os
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

from ebbtide._errors import ObjectGone, StoreGone
from ebbtide._store.connect import connect
from ebbtide.ray._objects.calls import awaited
from ebbtide.ray._objects.home import Home, Place, agent_at
from ebbtide.ray._objects.server import Plan
from ebbtide.ray._objects.tokens import Tokens

# Any actor keeps the autoscaler from removing its node, so an empty agent retires: after the first
# time if its store has returned its memory, and else after the second.
IDLE_SECONDS, WARM_IDLE_SECONDS = 10, 60
CHUNK_BYTES = 4 << 20
CHUNKS_IN_FLIGHT = 2
ENVIRONMENT = {
    # Chunks then travel inside Ray's replies, and leave no pages behind in its store.
    "RAY_max_direct_call_object_size": str(2 * CHUNK_BYTES),
    # Ray copies each chunk several times, and glibc would fault in new pages for every copy.
    "MALLOC_MMAP_THRESHOLD_": str(8 * CHUNK_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(16 * CHUNK_BYTES),
    "MALLOC_ARENA_MAX": "1",
}


@dataclass
class _Original:
    tenant: str
    copiers: set[Home] = field(default_factory=set)


@dataclass
class _Freed:
    """The keys of another agent's copies that it has yet to delete."""

    keys: set[str] = field(default_factory=set)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class Agent:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._is_stopping = threading.Event()
        self._tokens = Tokens(self._free)
        self._originals: dict[str, _Original] = {}
        self._freed_for: defaultdict[Home, _Freed] = defaultdict(_Freed)
        # For each other agent, the keys and tenants of our copies.
        self._copies: dict[Home, dict[str, str]] = {}
        self._pulls: dict[str, asyncio.Task[None]] = {}
        self._followers: set[asyncio.Task[None]] = set()
        self._window = asyncio.Semaphore(4 * CHUNKS_IN_FLIGHT)
        self._idle_seconds = 0
        self._sockets: dict[str, str] = {}

    async def start(self, plan: Plan) -> dict[str, str]:
        """Returns each tenant's socket."""
        if self._sockets:
            return self._sockets
        session = ray._private.worker.global_worker.node.get_session_dir_path()
        prefix = os.path.join(session, "sockets", self._home.name)
        self._server = plan.serve(prefix)
        threading.Thread(
            target=_end_with, args=[self._server, self._is_stopping], daemon=True
        ).start()
        self._sockets = plan.sockets(prefix)
        self._stores = {name: connect(path) for name, path in self._sockets.items()}
        # One each, so that a full tenant's waiting holds up no other.
        self._waiters = {name: ThreadPoolExecutor(64) for name in self._stores}
        self._retirement = asyncio.create_task(self._retire_when_idle())
        return self._sockets

    async def ping(self) -> None:
        """Raises `StoreGone` only if the store has ended."""
        if self._is_stopping.is_set() or self._server.poll() is not None:
            raise StoreGone(f"{self._home} has ended")
        self._idle_seconds = 0

    async def _retire_when_idle(self) -> None:
        while not self._may_retire():
            await asyncio.sleep(1)
            self._idle_seconds += 1
        await self.stop()
        ray.kill(ray.get_runtime_context().current_actor)

    def _may_retire(self) -> bool:
        # A put takes its token first, so none can be under way.
        if self._tokens or self._pulls or any(self._copies.values()):
            self._idle_seconds = 0
        if IDLE_SECONDS <= self._idle_seconds < WARM_IDLE_SECONDS:
            with contextlib.suppress(StoreGone):
                return not any(store.stats()["warm_bytes"] for store in self._stores.values())
        return self._idle_seconds >= WARM_IDLE_SECONDS

    async def stop(self) -> None:
        self._is_stopping.set()
        self._server.terminate()
        await asyncio.to_thread(self._server.wait)

    async def stats(self) -> dict[str, dict[str, Any]]:
        return {name: store.stats() for name, store in self._stores.items()}

    async def lease(self, tenant: str | None, count: int) -> list[tuple[int, Any]]:
        """Numbered tokens: blank, or each for a new object of `tenant`."""
        await self.ping()
        leases = [self._tokens.issue() for _ in range(count)]
        if tenant is not None:
            for number, _ in leases:
                self._originals[self._home.key(number)] = _Original(tenant)
                self._tokens.bind(number, self._home.key(number))
        return leases

    async def token_for(self, key: str) -> list[Any]:
        number, token = self._tokens.issue()
        self._bind(number, key)
        return [token]

    async def hand_over(self, keys: dict[int, str], last: int) -> None:
        """Binds blank tokens to objects, and returns once the token `last` is out of scope."""
        for number, key in keys.items():
            self._bind(number, key)
        await self._tokens.dropped(last)

    def _bind(self, number: int, key: str) -> None:
        if key in self._originals:
            self._tokens.bind(number, key)

    def _free(self, key: str) -> None:
        original = self._originals.pop(key)
        for copier in original.copiers:
            self._freed_for[copier].keys.add(key)
            self._freed_for[copier].has_news.set()
        self._delete(original.tenant, key)

    def _delete(self, tenant: str, key: str) -> None:
        with contextlib.suppress(KeyError):
            self._stores[tenant].delete(key)

    async def read(self, place: Place, start: int) -> bytes:
        try:
            data = self._stores[place.tenant].get(place.key)
        except KeyError:
            raise ObjectGone("the object has been freed") from None
        return bytes(data[start : start + CHUNK_BYTES].data)

    async def note_copy(self, key: str, copier: Home) -> bool:
        """Returns whether the object still lives."""
        if original := self._originals.get(key):
            original.copiers.add(copier)
        return original is not None

    async def next_freed(self, copier: Home, deleted: list[str]) -> list[str]:
        """`deleted` is the answer to the last call."""
        freed = self._freed_for[copier]
        freed.keys.difference_update(deleted)
        while not freed.keys:
            freed.has_news.clear()
            await freed.has_news.wait()
        return list(freed.keys)

    async def pull(self, place: Place, timeout: float | None) -> None:
        """Makes this node's copy, once however many ask."""
        await self.ping()
        if place.key not in self._pulls:
            if place.key in self._stores[place.tenant]:
                return
            task = self._pulls[place.key] = asyncio.create_task(self._copy(place, timeout))
            task.add_done_callback(lambda _: self._pulls.pop(place.key))
        await asyncio.shield(self._pulls[place.key])

    async def _copy(self, place: Place, timeout: float | None) -> None:
        origin = await asyncio.to_thread(agent_at, place.home)
        store = self._stores[place.tenant]
        draft = await asyncio.get_running_loop().run_in_executor(
            self._waiters[place.tenant], lambda: store.create(place.nbytes, "u1", timeout=timeout)
        )
        starts = iter(range(0, place.nbytes, CHUNK_BYTES))

        async def fetch() -> None:
            for start in starts:
                async with self._window:
                    chunk = await awaited(
                        partial(origin.read.remote, place, start), str(place.home)
                    )
                draft._write(start, chunk)

        try:
            fetchers = [fetch() for _ in range(CHUNKS_IN_FLIGHT)]
            for failure in await asyncio.gather(*fetchers, return_exceptions=True):
                if failure:
                    raise failure
            draft.seal(name=place.key)
        finally:
            # An exception's traceback would keep the memory.
            draft = None  # type: ignore[assignment]
        await self._keep_in_step(place, origin)

    async def _keep_in_step(self, place: Place, origin: Any) -> None:
        if place.home not in self._copies:
            self._copies[place.home] = {}
            follower = asyncio.create_task(self._follow(place.home, origin))
            self._followers.add(follower)
            follower.add_done_callback(self._followers.discard)
        copies = self._copies[place.home]
        copies[place.key] = place.tenant
        note = partial(origin.note_copy.remote, place.key, self._home)
        try:
            if not await awaited(note, str(place.home)):
                raise ObjectGone("the object has been freed")
        except BaseException:
            copies.pop(place.key, None)
            self._delete(place.tenant, place.key)
            raise

    async def _follow(self, home: Home, origin: Any) -> None:
        """Deletes our copies as their originals go, and all of them if their agent does."""
        copies = self._copies[home]
        keys: list[str] = []
        with contextlib.suppress(StoreGone):
            while True:
                ask = partial(origin.next_freed.remote, self._home, keys)
                keys = await awaited(ask, str(home), None)
                for key in keys:
                    if key in copies:
                        self._delete(copies.pop(key), key)
        for key, tenant in self._copies.pop(home).items():
            self._delete(tenant, key)


def _end_with(server: Any, is_stopping: threading.Event) -> None:
    """An agent without its store must make way for a new one."""
    for line in server.stderr:
        sys.stderr.write(line)
    # Ray would report that as a crash.
    if not is_stopping.is_set():
        os._exit(1)
