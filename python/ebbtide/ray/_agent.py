"""The actor that keeps a node's store, and moves objects between the nodes.

An object is an array of bytes in the store, named by a key. With each key goes a *token*: a tiny
ObjectRef that the agent owns, and that every ref carries. When Ray finds the token out of scope,
the agent deletes the name, and so do the agents that made a copy.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ray

from ebbtide._connect import connect
from ebbtide._errors import ObjectGone, StoreGone
from ebbtide.ray._calls import NAMESPACE, awaited
from ebbtide.ray._claims import Claim, Ticket
from ebbtide.ray._server import Plan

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


class Home(NamedTuple):
    """One agent. Its successor on the same node has another name."""

    name: str
    node_id: str

    def __str__(self) -> str:
        return f"the store on node {self.node_id[:8]}"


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


class Agent:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._is_stopping = threading.Event()
        self._numbers = itertools.count()
        # For each key that we leased, the agents that hold a copy.
        self._copiers: dict[str, set[Home]] = {}
        self._freed_for: defaultdict[Home, asyncio.Queue[str]] = defaultdict(asyncio.Queue)
        # For each other agent, the keys and tenants of our copies.
        self._copies: dict[Home, dict[str, str]] = {}
        self._pulls: dict[str, asyncio.Task[None]] = {}
        self._followers: set[asyncio.Task[None]] = set()
        self._window = asyncio.Semaphore(4 * CHUNKS_IN_FLIGHT)
        # The tokens of Ray Data's blocks, by mailbox and key.
        self._kept: dict[int, dict[str, Any]] = {}

    async def start(self, plan: Plan, registry: Any) -> dict[str, str]:
        """Returns each tenant's socket."""
        self._registry = registry
        session = ray._private.worker.global_worker.node.get_session_dir_path()
        prefix = os.path.join(session, "sockets", self._home.name)
        self._server = plan.serve(prefix)
        threading.Thread(
            target=_end_with, args=[self._server, self._is_stopping], daemon=True
        ).start()
        self._stores = {name: connect(path) for name, path in plan.sockets(prefix).items()}
        # One each, so that a full tenant's waiting holds up no other.
        self._waiters = {name: ThreadPoolExecutor(64) for name in self._stores}
        return plan.sockets(prefix)

    async def stop(self) -> None:
        self._is_stopping.set()
        self._server.terminate()
        await asyncio.to_thread(self._server.wait)

    async def stats(self) -> dict[str, dict[str, Any]]:
        return {name: store.stats() for name, store in self._stores.items()}

    async def lease(self, tenant: str, count: int) -> list[tuple[str, Any]]:
        """Keys with their tokens. With those in hand, a put needs nothing more of the agent."""
        later = asyncio.get_running_loop().call_soon_threadsafe
        core = ray._private.worker.global_worker.core_worker
        leases = []
        for _ in range(count):
            key, token = f"{self._home.name}/{next(self._numbers)}", ray.put(b"")
            self._copiers[key] = set()
            core.add_object_out_of_scope_callback(
                token, lambda _, key=key: later(self._free, tenant, key)
            )
            leases.append((key, token))
        return leases

    async def keep(self, ticket: Ticket, output: int) -> tuple[str, Any]:
        """A lease for a task's output, which lasts until the task's ledger releases it."""
        if ticket.registry_id != self._registry._actor_id.hex():
            raise StoreGone("the task began before this job's stores were shut down")
        [(key, token)] = await self.lease(ticket.tenant, 1)
        self._kept.setdefault(ticket.mailbox, {})[key] = token
        self._registry.post_claim.remote(
            ticket.mailbox, Claim(ticket.task, output, self._home, key)
        )
        return key, token

    async def release(self, mailbox: int, keys: list[str] | None) -> None:
        """`None` is for all, when the mailbox has closed."""
        if keys is None:
            self._kept.pop(mailbox, None)
        for key in keys or ():
            self._kept.get(mailbox, {}).pop(key, None)

    def _free(self, tenant: str, key: str) -> None:
        for copier in self._copiers.pop(key):
            self._freed_for[copier].put_nowait(key)
        self._delete(tenant, key)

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
        self._copiers.get(key, set()).add(copier)
        return key in self._copiers

    async def next_freed(self, copier: Home) -> list[str]:
        queue = self._freed_for[copier]
        return [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]

    async def pull(self, place: Place, timeout: float | None) -> None:
        """Makes this node's copy, once however many ask."""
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
                    chunk = await awaited(origin.read.remote(place, start), str(place.home))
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
        try:
            if not await awaited(origin.note_copy.remote(place.key, self._home), str(place.home)):
                raise ObjectGone("the object has been freed")
        except BaseException:
            copies.pop(place.key, None)
            self._delete(place.tenant, place.key)
            raise

    async def _follow(self, home: Home, origin: Any) -> None:
        """Deletes our copies as their originals go, and all of them if their agent does."""
        copies = self._copies[home]
        with contextlib.suppress(StoreGone):
            while True:
                for key in await awaited(origin.next_freed.remote(self._home), str(home), None):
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
