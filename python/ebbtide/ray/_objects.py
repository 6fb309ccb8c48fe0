"""`put` and `get`, from any task or actor."""

import os
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from ebbtide._errors import InvalidInput, ObjectGone
from ebbtide.ray._agent import Place
from ebbtide.ray._handover import hold_if_yielding
from ebbtide.ray._link import Link, current_tenant, with_link
from ebbtide.ray._packing import Bytes, Packed, aligned_bytes, unpack

# Ray passes anything smaller inside its own messages, which no store can beat.
SMALL_BYTES = 64 << 10


@dataclass(frozen=True, repr=False, slots=True)
class Ref:
    """Keeps an object alive wherever Ray carries it: in arguments, results and Ray's objects."""

    _id: str
    # A small object's own bytes.
    _place: Place | bytes = field(compare=False)
    _token: Any = field(compare=False)
    _handles: list[Any] = field(compare=False)

    def __repr__(self) -> str:
        return f"<ebbtide.ray.Ref {self._id}>"

    def __deepcopy__(self, memo: object) -> "Ref":
        return self


Ref.__module__ = "ebbtide.ray"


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
        key, token = link.lease(owner)
        draft = store.create(packed.nbytes, "u1", timeout=timeout)
        packed.write(draft)
        draft.seal(name=key)
        hold_if_yielding(token)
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


def read(place: Place | bytes, writable: bool, timeout: float | None) -> Bytes:
    if isinstance(place, bytes):
        data = aligned_bytes(len(place))
        data[:] = np.frombuffer(place, np.uint8)
        data.flags.writeable = writable
        return data

    def view(link: Link) -> Bytes:
        store = link.store(place.tenant)
        if place.home != link.home and place.key not in store:
            link.pull(place, timeout)
        try:
            return cast(Bytes, store.get(place.key, writable=writable))
        except KeyError:
            raise ObjectGone("the object has been freed") from None

    return with_link(view)
