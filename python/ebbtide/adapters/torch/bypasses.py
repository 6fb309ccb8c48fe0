"""Counts the tensors that are left to torch's own shared memory."""

import functools
from multiprocessing import context
from typing import Any

from ebbtide._process.notices import count_bypassed
from ebbtide._transport.picklers import ForkingPickler
from ebbtide.adapters._patching import HooksMoved, find

_SHARED_ALREADY = "tensors were in torch's shared memory already"
_NO_LOADER = "tensors that no loader sent went through torch's shared memory"


def patch() -> None:
    kind = find("torch", "UntypedStorage").UntypedStorage
    if (stock := ForkingPickler._extra_reducers.get(kind)) is None:
        raise HooksMoved("torch has registered no reducer for its storages")

    @functools.wraps(stock)
    def reduce_storage(storage: Any) -> Any:
        was_shared = storage.is_shared()
        reduced = stock(storage)
        # What a process is started with is no batch.
        if context.get_spawning_popen() is None:
            count_bypassed(_SHARED_ALREADY if was_shared else _NO_LOADER, storage.nbytes())
        return reduced

    ForkingPickler.register(kind, reduce_storage)
