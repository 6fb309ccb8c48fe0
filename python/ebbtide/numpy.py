"""NumPy arrays that are born in the store, so that sending one copies nothing."""

import contextlib
from collections.abc import Iterator

from ebbtide import _connect, _native
from ebbtide._native import Store

__all__ = ["allocator"]


@contextlib.contextmanager
def allocator(store: Store | None = None) -> Iterator[None]:
    """Allocates this thread's large arrays in `store`, or in the one that `connect()` gives.

    They behave as any others, and stay valid after the block.
    """
    handler = _native.numpy_handler(_connect.default_store() if store is None else store)
    previous = _native.set_numpy_handler(handler)
    try:
        yield
    finally:
        _native.set_numpy_handler(previous)
