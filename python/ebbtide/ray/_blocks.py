"""A worker's side of Ray Data: large outputs go into the store, and Ray gets a *stub* for each.

Unpickling a stub gives the block, so whatever reads a block needs no change.
"""

import contextlib
import logging
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray

from ebbtide._errors import Error, ObjectGone, StoreFull, StoreGone
from ebbtide.ray import _registry
from ebbtide.ray._agent import CHUNK_BYTES, Place, agent_at
from ebbtide.ray._calls import result
from ebbtide.ray._claims import Ticket
from ebbtide.ray._link import Link, with_link
from ebbtide.ray._objects import read
from ebbtide.ray._packing import Bytes, Packed, aligned_bytes, unpack

# A block is worth carrying if it is this many times as large as its stub.
LEAST_STUBS = 10
# A buffer is a shuffle's shard.
_KINDS = [("pyarrow", "Table"), ("pyarrow", "Buffer"), ("pandas", "DataFrame")]

_log = logging.getLogger("ebbtide.ray")


class BlockLost(ray.exceptions.ObjectLostError, StoreGone):  # type: ignore[misc]
    """Ray Data treats it as it does any lost block."""

    def __init__(self, cause: str) -> None:
        super().__init__("", None, "")
        self.args = (cause,)

    def __str__(self) -> str:
        return f"a block cannot be read: {self.args[0]}"


def stored(ticket: Ticket, output: int, value: Any) -> Any:
    """A stub, or else the value itself, for Ray's store."""
    if not any(isinstance(value, getattr(sys.modules.get(m), kind, ())) for m, kind in _KINDS):
        return value
    # When Ray runs a task again to rebuild an output, its ledger may have let go of it long ago.
    if ray._private.worker.global_worker.core_worker.get_current_task_attempt_number():
        return value
    packed = Packed(value, like_ray=True)
    if packed.handles or packed.nbytes < LEAST_STUBS * ticket.stub_bytes:
        return value

    def store(link: Link) -> _Padded:
        draft = link.store(ticket.tenant).create(packed.nbytes, "u1", timeout=0)
        lease = link.keep(ticket, output)
        packed.write(draft)
        # The token keeps the agent from deleting the name before it exists.
        key, _token = lease()
        draft.seal(name=key)
        place = Place(link.home, ticket.tenant, key, packed.nbytes)
        return _Padded(_Stub(place, ticket, output, len(value)))

    try:
        return with_link(store)
    except Error as error:
        if not isinstance(error, StoreFull):
            _log.warning("A block goes to Ray's object store instead: %s", error)
        return value


class _Stub(NamedTuple):
    place: Place
    ticket: Ticket
    output: int
    # In rows, or in bytes for a buffer.
    length: int


class _Padded:
    """A stub that Ray keeps in its store on the block's node, and not inside a message.

    Ray then sends readers to that node, and runs the task again if the node is lost.
    """

    def __init__(self, stub: _Stub) -> None:
        self._stub = stub

    def __reduce__(self) -> Any:
        return _load, (self._stub, pickle.PickleBuffer(bytes(self._stub.ticket.stub_bytes)))


def _load(stub: _Stub, padding: object) -> Any:
    """Ray raises an error that is returned. One that is raised, Ray Data would retry for ever."""
    # This thread could never receive the replies that it waited for.
    if Path("/proc/thread-self/comm").read_text().strip() == "worker.io":
        return BlockLost("it cannot be awaited. Use asyncio.to_thread(ray.get, ref).")
    with _others_may_unpickle():
        try:
            data = _bytes_of(stub.place)
        except Error as loss:
            try:
                return _remade(stub)
            except (Error, ray.exceptions.RayError) as error:
                return BlockLost(f"{loss}. Nor can it be made again: {error}")
    return unpack(lambda _: data, [], writable=False)


def _remade(stub: _Stub) -> Any:
    registry = _registry.find()
    if registry is None or registry._actor_id.hex() != stub.ticket.registry_id:
        raise StoreGone("its job's stores have been shut down")
    asked = registry.remake.remote(stub.ticket.mailbox, stub.ticket.task, stub.output)
    [ref] = result(asked, _registry.WHO, None)
    block = ray.get(ref)
    if block is None or len(block) != stub.length:
        raise ObjectGone("its task gave another block this time")
    return block


@contextlib.contextmanager
def _others_may_unpickle() -> Iterator[None]:
    """Lets go of the lock that Ray unpickles under. The thread that brings replies may want it."""
    lock = ray._private.worker.global_worker.function_actor_manager.lock
    state = lock._release_save() if lock._is_owned() else None
    try:
        yield
    finally:
        if state:
            lock._acquire_restore(state)


def _bytes_of(place: Place) -> Bytes:
    with contextlib.suppress(StoreFull):
        return read(place, writable=False, timeout=0)
    # The tenant has no room for a copy on this node.
    data, origin = aligned_bytes(place.nbytes), agent_at(place.home)
    for start in range(0, place.nbytes, CHUNK_BYTES):
        chunk = result(origin.read.remote(place, start), str(place.home))
        data[start : start + CHUNK_BYTES] = np.frombuffer(chunk, "u1")
    data.flags.writeable = False
    return data
