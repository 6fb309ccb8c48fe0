"""NumPy arrays that are born in the store, so that sending one copies nothing."""

import contextlib
from collections.abc import Iterator

from ebbtide import _native
from ebbtide._native import Store
from ebbtide._store.connect import default_store

__all__ = ["allocator"]


@contextlib.contextmanager
def allocator(store: Store | None = None) -> Iterator[None]:
    """Allocates this thread's large arrays in `store`, or in the one that `connect()` gives.

    They behave as any others, and stay valid after the block.
    """
    handler = (default_store() if store is None else store)._numpy_handler()
    previous = _native.set_numpy_handler(handler)
    try:
        yield
    finally:
        _native.set_numpy_handler(previous)
