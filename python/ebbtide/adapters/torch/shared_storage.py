"""torch's truly shared storages, in anonymous memory files rather than in /dev/shm.

They are not objects of the store: several processes write them, and the kernel frees each with
its last descriptor. torch passes them between processes exactly as it does its own.
"""

import functools
import os
import sys
import threading
from typing import Any

from ebbtide._process import memfd

_NEEDED = ("_new_shared_fd_cpu", "_new_using_fd_cpu", "_share_fd_cpu_")

_moving = threading.RLock()


def _reset_lock() -> None:
    global _moving
    _moving = threading.RLock()


def _forbid_resizing(storage: Any) -> None:
    """A resize would unshare it. Showing it to NumPy is Python's only way to set that flag."""
    torch = sys.modules["torch"]
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def patch(storage_type: Any) -> None:
    if not all(hasattr(storage_type, name) for name in _NEEDED):
        return
    stock_new, stock_share = storage_type._new_using_fd_cpu, storage_type._share_fd_cpu_

    def new(nbytes: int) -> Any:
        if nbytes <= 0:
            return stock_new(nbytes)
        fd = memfd.create("torch-shared")
        try:
            os.ftruncate(fd, nbytes)
            return storage_type._new_shared_fd_cpu(fd, nbytes)
        finally:
            os.close(fd)

    @functools.wraps(stock_share)
    def share(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _moving:
            if self.device.type == "cpu" and self.nbytes() > 0 and not self.is_shared():
                shared = new(self.nbytes())
                shared.copy_(self)
                # In place, so that every tensor over this storage moves with it.
                self._swap_data_ptr_(shared)
                _forbid_resizing(self)
        return stock_share(self, *args, **kwargs)

    storage_type._new_using_fd_cpu = staticmethod(new)
    # Before torch 2.12 nothing but torch's own code can move a storage's data.
    if hasattr(storage_type, "_swap_data_ptr_"):
        storage_type._share_fd_cpu_ = share
        os.register_at_fork(after_in_child=_reset_lock)
