"""Counts the payload on the standard library's routes that the store leaves alone."""

import functools
import os
from typing import Any

from ebbtide._codec.packer import LARGE_BYTES
from ebbtide._process.notices import count_bypassed
from ebbtide.adapters._patching import find

_CONNECTION = "a Pipe, Connection or manager carried them, which may lead to another host"
_SHARED_MEMORY = "the program put them in multiprocessing.shared_memory"


def patch_connection() -> None:
    base = "_ConnectionBase"
    needed = (f"{base}._check_closed", f"{base}._check_writable", "Connection._send_bytes")
    module = find("multiprocessing.connection", "_ForkingPickler", *needed)

    # All of the stock method, since to wrap it would slow small messages.
    @functools.wraps(module._ConnectionBase.send)
    def send(self: Any, obj: Any) -> None:
        self._check_closed()
        self._check_writable()
        message = module._ForkingPickler.dumps(obj)
        if len(message) >= LARGE_BYTES:
            count_bypassed(_CONNECTION, len(message))
        self._send_bytes(message)

    module._ConnectionBase.send = send


def patch_shared_memory() -> None:
    if os.environ.get("EBBTIDE_SHM"):
        return  # `run --shm` serves these, and its summary lists them.
    kind = find("multiprocessing.shared_memory", "SharedMemory").SharedMemory
    stock = kind.__init__

    @functools.wraps(stock)
    def __init__(
        self: Any, name: Any = None, create: Any = False, *args: Any, **kwargs: Any
    ) -> None:
        stock(self, name, create, *args, **kwargs)
        if create and self.size >= LARGE_BYTES:
            count_bypassed(_SHARED_MEMORY, self.size)

    kind.__init__ = __init__
