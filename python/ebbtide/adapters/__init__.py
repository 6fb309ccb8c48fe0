"""One module for each framework, applied by `ebbtide run` and `ebbtide.install()`. Not public.

They keep the framework's own pipes, and send tickets down them in place of arrays.
"""

import importlib
from types import ModuleType

from ebbtide._transport import warn_once


class HooksMoved(Exception):
    """A framework's private names are not where the adapter expects them."""


def require(owner: object, *names: str) -> None:
    """Each patch calls this before it changes anything."""
    for name in names:
        if not hasattr(owner, name):
            raise HooksMoved(f"{getattr(owner, '__name__', owner)} has no {name}")


def apply(adapter: str, patch: str, module: ModuleType) -> None:
    try:
        getattr(importlib.import_module(f"{__name__}.{adapter}"), patch)(module)
    except HooksMoved as moved:
        warn_once(
            adapter, f"this version of {adapter} is not supported, and runs as usual: {moved}"
        )
