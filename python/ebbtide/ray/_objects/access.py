"""`put` and `get`, from any task or actor."""

import os
from typing import Any

from ebbtide._errors import InvalidInput
from ebbtide.ray._objects.home import Place
from ebbtide.ray._objects.leases import supply
from ebbtide.ray._objects.link import Link, current_tenant, with_link
from ebbtide.ray._objects.packing import Packed, unpack
from ebbtide.ray._objects.reading import read
from ebbtide.ray._objects.ref import Ref

# Ray passes anything smaller inside its own messages, which no store can beat.
SMALL_BYTES = 64 << 10


def put(value: object, *, tenant: str | None = None, timeout: float | None = 10.0) -> Ref:
    """Stores a value on this node, for `tenant` or else for the one that this task runs as.

    In a full store it waits for `timeout` seconds, and then raises `StoreFull`.
    """
    packed = Packed(value)
    owner = current_tenant() if tenant is None else tenant

    def store_it(link: Link) -> Ref:
        store = link.store(owner)
        if packed.nbytes < SMALL_BYTES:
            return Ref(os.urandom(12).hex(), bytes(packed), None, packed.handles)
        number, token, _ = supply(link.home, owner).take()
        key = link.home.key(number)
        draft = store.create(packed.nbytes, "u1", timeout=timeout)
        packed.write(draft)
        draft.seal(name=key)
        return Ref(key, Place(link.home, owner, key, packed.nbytes), token, packed.handles)

    return with_link(store_it)


def get(ref: Ref, /, *, writable: bool = False, timeout: float | None = 10.0) -> Any:
    """Returns the value, whose arrays are views of this node's store.

    An object from another node is copied here first, once for all of the node's processes.
    `timeout` is how long that copy may wait for room.
    """
    if not isinstance(ref, Ref):
        raise InvalidInput(f"expected a ref from ebbtide.ray.put, not {type(ref).__qualname__}")
    return unpack(lambda kind: read(ref._place, kind, timeout), ref._handles, writable)
