"""A worker's side of Ray Data: large outputs go into the store, and Ray gets a *stub* for each.

Unpickling a stub gives the block, so whatever reads a block needs no change.
"""

import contextlib
import inspect
import itertools
import logging
import pickle
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray

from ebbtide._errors import Error, StoreFull, StoreGone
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


def carrying(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same task with a ticket as its first argument."""

    def yields(ticket: Ticket, /, *args: Any, **kwargs: Any) -> Any:
        return (yield from _stream(ticket, function(*args, **kwargs)))

    def returns(ticket: Ticket, /, *args: Any, **kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if inspect.isgenerator(value):
            return _stream(ticket, value)
        if ticket.num_returns in (None, 1):
            return _stored(ticket, 0, value)
        return tuple(_stored(ticket, *output) for output in enumerate(value))

    twin = yields if inspect.isgeneratorfunction(function) else returns
    for name in ("__module__", "__name__", "__qualname__"):
        setattr(twin, name, getattr(function, name))
    return twin


class CarryingWorker:
    """Comes before the class of a pool's actors."""

    def carries_blocks(self) -> None:
        """Marks the handles of such actors."""

    def submit(self, *args: Any, ebbtide_ticket: Ticket | None = None, **kwargs: Any) -> Any:
        outputs = super().submit(*args, **kwargs)  # type: ignore[misc]
        yield from _stream(ebbtide_ticket, outputs) if ebbtide_ticket else outputs


def _stream(ticket: Ticket, outputs: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    reply = None
    with contextlib.closing(outputs):
        for output in itertools.count():
            try:
                reply = yield _stored(ticket, output, outputs.send(reply))
            except StopIteration as end:
                return end.value


def _stored(ticket: Ticket, output: int, value: Any) -> Any:
    """A stub, or else the value itself, for Ray's store."""
    if not any(isinstance(value, getattr(sys.modules.get(m), kind, ())) for m, kind in _KINDS):
        return value
    # When Ray runs a task again to rebuild an output, its ledger may have let go of it long ago.
    if ray._private.worker.global_worker.core_worker.get_current_task_attempt_number():
        return value
    packed = Packed(value, like_ray=True)
    if packed.handles or packed.nbytes < LEAST_STUBS * ticket.stub_bytes:
        return value

    def store(link: Link) -> _Stub:
        draft = link.store(ticket.tenant).create(packed.nbytes, "u1", timeout=0)
        lease = link.keep(ticket, output)
        packed.write(draft.array)
        # The token keeps the agent from deleting the name before it exists.
        key, _token = lease()
        draft.seal(name=key)
        return _Stub(Place(link.home, ticket.tenant, key, packed.nbytes), ticket.stub_bytes)

    try:
        return with_link(store)
    except Error as error:
        if not isinstance(error, StoreFull):
            _log.warning("A block goes to Ray's object store instead: %s", error)
        return value


class _Stub:
    """Padded, so that Ray keeps it in its store on the block's node, and not inside a message.

    Ray then sends readers to that node, and runs the task again if the node is lost.
    """

    def __init__(self, place: Place, nbytes: int) -> None:
        self._place, self._nbytes = place, nbytes

    def __reduce__(self) -> Any:
        return _load, (self._place, pickle.PickleBuffer(bytes(self._nbytes)))


def _load(place: Place, padding: object) -> Any:
    """Ray raises an error that is returned. One that is raised, Ray Data would retry for ever."""
    if Path("/proc/thread-self/comm").read_text().strip() == "worker.io":
        return BlockLost("it cannot be awaited. Use asyncio.to_thread(ray.get, ref).")
    try:
        with _others_may_unpickle():
            data = _bytes_of(place)
    except Error as error:
        return BlockLost(str(error))
    return unpack(lambda _: data, [], writable=False)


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
