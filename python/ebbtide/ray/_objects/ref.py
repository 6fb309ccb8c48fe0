"""The ref, and how Ray carries it from one process to another."""

import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import ray

from ebbtide.ray._objects import routes
from ebbtide.ray._objects.handover import Handover, own_token
from ebbtide.ray._objects.home import Place
from ebbtide.ray._objects.packing import Bytes, Handle
from ebbtide.ray._objects.reading import read

# How long a yielded ref of another node may wait for room on this one.
ROOM_SECONDS = 10.0

_background = ThreadPoolExecutor(4, "ebbtide-handover")


@dataclass(frozen=True, repr=False, slots=True)
class Ref(Handle):
    """Keeps an object alive wherever Ray carries it: in arguments, results and Ray's objects."""

    _id: str
    # Or the object's own bytes, if it is small or was yielded.
    _place: Place | bytes | Bytes = field(compare=False)
    # An ObjectRef, or the future of one.
    _token: Any = field(compare=False)
    _handles: list[Any] = field(compare=False)

    def __repr__(self) -> str:
        return f"<ebbtide.ray.Ref {self._id}>"

    def __copy__(self) -> "Ref":
        return self

    def __deepcopy__(self, memo: object) -> "Ref":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(place := self._place, Place):
            return Ref, (self._id, place, None, self._handles)
        token = self._token.result() if isinstance(self._token, Future) else self._token
        route = routes.route()
        if route is routes.Route.YIELDED:
            # Ray can report a yielded token as dropped before the caller has heard of it.
            with ThreadPoolExecutor(1) as thread:
                data = thread.submit(read, place, False, ROOM_SECONDS).result()
            return Ref, (self._id, data, None, self._handles)
        if route is routes.Route.RETURNED:
            handover = Handover.current()
            fields = self._id, place, handover.token_for(place, token), self._handles
            return _from_worker, (*fields, pickle.PickleBuffer(handover))
        return Ref if routes.is_driver() else _from_worker, (self._id, place, token, self._handles)


Ref.__module__ = "ebbtide.ray"


def _from_worker(name: str, place: Place, token: Any, handles: list[Any], *_: object) -> Ref:
    """The workers that passed it on may exit before the agent hears of us, so we tell it."""
    if ray.is_initialized():
        if (carrier := routes.carrier()) is None:
            token = own_token(place, token)
        elif not routes.is_own(carrier):
            # This may be Ray's own network thread. The carrier keeps its owner from exiting.
            token = _background.submit(lambda old, _: own_token(place, old), token, carrier)
    return Ref(name, place, token, handles)
