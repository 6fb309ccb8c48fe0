"""Makes sure that an agent knows a ref's new holder before the old one can go.

Ray tells a token's owner of a new holder only when the old holder drops it, and in the background.
If that process exits or is killed first, the owner takes the token for out of scope.
"""

import contextlib
import threading
import weakref
from collections import defaultdict
from functools import partial
from typing import Any

import ray

from ebbtide._errors import StoreGone
from ebbtide.ray._objects.calls import result
from ebbtide.ray._objects.home import Home, Place, agent_at
from ebbtide.ray._objects.leases import Lease, supply

_thread = threading.local()


class Handover(bytearray):
    """Holds a task's reply back until the agents know that its caller has the returned refs.

    It is a buffer of the pickled value. Ray drops those once it has noted the caller as a holder,
    and before it replies. So if the worker dies, either the agents know or the caller gets nothing.
    """

    def __init__(self) -> None:
        super().__init__(1)
        # Each object's new token and key, and the token that keeps it until then.
        self._moving: defaultdict[Home, list[tuple[Lease, str, Any]]] = defaultdict(list)

    @classmethod
    def current(cls) -> "Handover":
        """All the refs of one value share it."""
        if (handover := getattr(_thread, "handover", lambda: None)()) is None:
            handover = cls()
            _thread.handover = weakref.ref(handover)
        return handover

    def token_for(self, place: Place, token: Any) -> Any:
        """A token for the caller alone, which this process can therefore drop at once."""
        try:
            lease = supply(place.home).take()
        except StoreGone:
            return token
        self._moving[place.home].append((lease, place.key, token))
        return lease.token

    def __del__(self) -> None:
        core = ray._private.worker.global_worker.core_worker
        tokens = [lease.token for moving in self._moving.values() for lease, _, _ in moving]
        # The pickled value still lists them, and will remove their counts again.
        for token in tokens:
            core.remove_object_ref_reference(token)
        try:
            for home, moving in self._moving.items():
                with contextlib.suppress(StoreGone):
                    keys = {lease.number: key for lease, key, _ in moving}
                    # Ray reports drops in order, if the tokens came in order. This one is last.
                    last = supply(home).take_after(moving[-1][0]).number
                    call = partial(agent_at(home).hand_over.remote, keys, last)
                    result(call, str(home), None)
        finally:
            for token in tokens:
                core.add_object_ref_reference(token)


def own_token(place: Place, token: Any) -> Any:
    """A token that the agent has given to this very process. `token` must last until then."""
    with contextlib.suppress(StoreGone):
        call = partial(agent_at(place.home).token_for.remote, place.key)
        [token] = result(call, str(place.home), None)
    return token
