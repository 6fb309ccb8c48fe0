"""`os.memfd_create`, which Pythons that were built against an old C library lack, as conda's do."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    fd: int = _libc.memfd_create(os.fsencode(name), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
