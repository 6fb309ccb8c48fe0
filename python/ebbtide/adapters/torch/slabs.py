"""Storages that a queue shares, many to one memory file, so that each costs no descriptor.

A *slab* is such a file, which the kernel frees with its last holder. Each storage has an *extent*
of it, in whole pages that are never used again. The slab's first page has two flags for each
extent, which its sender and its first receiver set when they drop it, and the later of them gives
the pages back. One that has passed the extent on, by sending it again or by forking, never sets its
flag, so those pages last as long as the slab.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import threading
import weakref
from multiprocessing import reduction
from typing import Any

from ebbtide._process import memfd

MOST_STORAGE_BYTES = 8 << 20
_MOST_SLAB_BYTES = 64 << 20
_MOST_EXTENTS = 512
_SENDER, _RECEIVER = 0, 1

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_lock = threading.RLock()
# By inode, so that a process has one descriptor for each.
_slabs: weakref.WeakValueDictionary[int, _Slab] = weakref.WeakValueDictionary()
_filling: _Slab | None = None
# They differ while a fork is under way.
_forks_begun = _forks_ended = 0


def _whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


class _Slab:
    def __init__(self, fd: int, nbytes: int) -> None:
        torch = sys.modules["torch"]
        self._storage = torch.UntypedStorage._new_shared_fd_cpu(fd, nbytes)
        self.bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage).numpy()
        # For its creator: how many extents it has, and where the next starts.
        self.count, self.end = 0, mmap.PAGESIZE
        _slabs[os.fstat(fd).st_ino] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _join_slab, (reduction.DupFd(self._storage._get_shared_fd()), len(self.bytes))


def _join_slab(descriptor: Any, nbytes: int) -> _Slab:
    import torch  # noqa: F401

    fd = descriptor.detach()
    try:
        return _slabs.get(os.fstat(fd).st_ino) or _Slab(fd, nbytes)
    finally:
        os.close(fd)


class Extent:
    """One holder's claim. It lasts as long as the memory of the storage that it made."""

    def __init__(self, slab: _Slab, number: int, start: int, nbytes: int, flag: int | None) -> None:
        self._slab, self._number, self._start, self._nbytes = slab, number, start, nbytes
        self._flag, self._forks = flag, _forks_ended
        self._is_sent = flag != _SENDER
        self.address: int = slab.bytes.ctypes.data + start

    def make_storage(self) -> Any:
        torch = sys.modules["torch"]
        view = self._slab.bytes[self._start : self._start + self._nbytes]
        weakref.finalize(view, self._drop).atexit = False
        storage = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
        storage._ebbtide_extent = self
        return storage

    def reduce(self) -> tuple[Any, ...]:
        with _lock:
            is_first = not self._is_sent and self._forks == _forks_begun
            self._is_sent, self._flag = True, self._flag if is_first else None
        place = self._slab, self._number, self._start, self._nbytes
        return _receive, (*place, _RECEIVER if is_first else None)

    def _drop(self) -> None:
        if self._flag is not None and self._forks == _forks_begun:
            flags = self._slab.bytes[2 * self._number :][:2]
            flags[self._flag] = 1
            # Should each miss the other's flag, the pages only go back later.
            if flags.all() or not self._is_sent:
                _madvise(self.address, _whole_pages(self._nbytes), mmap.MADV_REMOVE)


def _receive(*claim: Any) -> Any:
    return Extent(*claim).make_storage()


def extent_of(storage: Any) -> Extent | None:
    extent: Extent | None = getattr(storage, "_ebbtide_extent", None)
    return extent if extent is not None and extent.address == storage.data_ptr() else None


def move_in(storage: Any) -> Extent:
    """Moves a storage's bytes, and so those of every tensor over it, to a new extent."""
    with _lock:
        if (extent := extent_of(storage)) is None:
            extent = _new_extent(storage.nbytes())
            shared = extent.make_storage()
            shared.copy_(storage)
            storage._swap_data_ptr_(shared)
            storage._ebbtide_extent = extent
        return extent


def _new_extent(nbytes: int) -> Extent:
    global _filling
    slab, room = _filling, _whole_pages(nbytes)
    if slab is None or slab.count == _MOST_EXTENTS or slab.end + room > len(slab.bytes):
        slab_bytes = mmap.PAGESIZE + max(room, min(_MOST_EXTENTS * room, _MOST_SLAB_BYTES))
        fd = memfd.create("torch-shared")
        try:
            os.ftruncate(fd, slab_bytes)
            slab = _Slab(fd, slab_bytes)
        finally:
            os.close(fd)
        _filling = slab if room < _MOST_SLAB_BYTES else _filling
    extent = Extent(slab, slab.count, slab.end, nbytes, _SENDER)
    slab.count, slab.end = slab.count + 1, slab.end + room
    return extent


def _begin_fork() -> None:
    global _forks_begun
    _forks_begun += 1


def _end_fork() -> None:
    global _forks_ended
    _forks_ended += 1


def _enter_child() -> None:
    global _filling, _forks_ended, _lock
    _filling, _forks_ended, _lock = None, _forks_begun, threading.RLock()


os.register_at_fork(before=_begin_fork, after_in_parent=_end_fork, after_in_child=_enter_child)
