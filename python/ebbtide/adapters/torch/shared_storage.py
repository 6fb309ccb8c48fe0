"""torch's truly shared storages, in anonymous memory files rather than in /dev/shm.

They are not objects of the store: several processes write them, and the kernel frees each with
its last descriptor. torch passes them between processes exactly as it does its own.
"""

import contextlib
import errno
import functools
import os
import sys
import threading
from typing import Any

from ebbtide._process import memfd
from ebbtide._process.notices import note_partial
from ebbtide._transport.picklers import ForkingPickler
from ebbtide.adapters._queues import sending
from ebbtide.adapters.torch import slabs

_NEEDED = ("_new_shared_fd_cpu", "_new_using_fd_cpu", "_share_fd_cpu_")

_moving = threading.RLock()
_has_dev_shm_filled = False


def _reset_lock() -> None:
    global _moving
    _moving = threading.RLock()


def _forbid_resizing(storage: Any) -> None:
    """A resize would unshare it. Showing it to NumPy is Python's only way to set that flag."""
    torch = sys.modules["torch"]
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def patch(storage_type: Any) -> None:
    if not all(hasattr(storage_type, name) for name in _NEEDED):
        note_partial("torch", "its shared tensors need /dev/shm")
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
        _share_in_slabs(storage_type)
    else:
        is_old = sys.modules["torch"].__version__ < (2, 12)
        note_partial("torch", "share_memory_() needs /dev/shm", is_known=is_old)


def _share_by_name(storage: Any) -> None:
    """`file_system` makes files that outlast their sender, so it has its way while there is room.

    It gets no second try, because torch leaks a descriptor with each failure.
    """
    global _has_dev_shm_filled
    if not _has_dev_shm_filled:
        try:
            storage._share_filename_cpu_()
            return
        except RuntimeError as error:
            if f"({errno.ENOSPC})" not in str(error):
                raise
            _has_dev_shm_filled = True
    slabs.move_in(storage)


def _share_in_slabs(storage_type: Any) -> None:
    torch = sys.modules["torch"]
    stock_reduce = ForkingPickler._extra_reducers.get(storage_type)
    stock_is_shared, stock_share_memory = storage_type.is_shared, storage_type.share_memory_
    if getattr(stock_reduce, "__module__", "") != "torch.multiprocessing.reductions":
        return

    def is_private(storage: Any) -> bool:
        return storage.device.type == "cpu" and storage.nbytes() > 0 and not is_shared(storage)

    def shares_by_name() -> bool:
        return bool(torch.multiprocessing.get_sharing_strategy() == "file_system")

    def reduce(storage: Any) -> Any:
        with _moving:
            if not is_private(storage):
                pass
            elif shares_by_name():
                _share_by_name(storage)
            elif sending.lane is not None and storage.nbytes() <= slabs.MOST_STORAGE_BYTES:
                # Short of address space or descriptors, torch's own way may still do.
                with contextlib.suppress(OSError, RuntimeError):
                    slabs.move_in(storage)
        extent = slabs.extent_of(storage)
        return extent.reduce() if extent else stock_reduce(storage)

    def is_shared(self: Any) -> bool:
        return stock_is_shared(self) or slabs.extent_of(self) is not None

    @functools.wraps(stock_share_memory)
    def share_memory_(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _moving:
            if is_private(self) and shares_by_name():
                _share_by_name(self)
            return self if slabs.extent_of(self) else stock_share_memory(self, *args, **kwargs)

    storage_type.is_shared, storage_type.share_memory_ = is_shared, share_memory_
    ForkingPickler.register(storage_type, reduce)
