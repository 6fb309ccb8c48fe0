"""A shared-memory object store for multi-process data pipelines.

>>> import ebbtide, numpy
>>> store = ebbtide.connect()
>>> ref = store.put(numpy.arange(3))
>>> store.get(ref)
array([0, 1, 2])
"""

from ebbtide._process import forks as _forks  # First, so that it covers the other imports.

# isort: split
from ebbtide import _wiring
from ebbtide._errors import (
    AccessDenied,
    Error,
    InvalidInput,
    ObjectGone,
    ProtocolError,
    StoreFull,
    StoreGone,
)
from ebbtide._native import VERSION as _VERSION
from ebbtide._native import Draft, Ref, Store
from ebbtide._store.connect import connect, get, install, put
from ebbtide._store.queue import Queue
from ebbtide._store.shared_list import SharedList

_wiring.connect_the_parts()

__version__: str = _VERSION

__all__ = [
    "AccessDenied",
    "Draft",
    "Error",
    "InvalidInput",
    "ObjectGone",
    "ProtocolError",
    "Queue",
    "Ref",
    "SharedList",
    "Store",
    "StoreFull",
    "StoreGone",
    "cached",
    "connect",
    "get",
    "install",
    "put",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ebbtide import k8s as k8s
    from ebbtide import ray as ray
    from ebbtide._store.cache.wrappers import cached
else:

    def __getattr__(name: str) -> object:
        """Makes these names work without an import of their own, and cost nothing until then."""
        if name == "cached":
            with _forks.loading:
                from ebbtide._store.cache.wrappers import cached

            return cached
        if name not in ("k8s", "ray"):
            raise AttributeError(f"module 'ebbtide' has no attribute {name!r}")
        import importlib

        return importlib.import_module(f"ebbtide.{name}")
