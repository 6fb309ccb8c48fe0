"""Applying an adapter, if the framework is as it expects."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ebbtide._process.notices import note_partial, warn_once


class HooksMoved(Exception):
    """A framework's private names are not where the adapter expects them."""


def find(module: str, *attributes: str) -> Any:
    """A module that the framework has imported. A patch finds all it needs before it starts."""
    try:
        found = sys.modules[module]
        for path in attributes:
            functools.reduce(getattr, path.split("."), found)
    except (KeyError, AttributeError) as missing:
        raise HooksMoved(f"{module}: {missing}") from None
    return found


def partly(adapter: str, consequence: str, patch: Callable[[], None]) -> None:
    """Applies a patch that the rest of an adapter can do without."""
    try:
        patch()
    except HooksMoved as moved:
        note_partial(adapter, f"{consequence} ({moved})")


def apply(adapter: str, patch: str, module: ModuleType) -> None:
    name = module.__name__
    # A program's own module may have the same name as a framework.
    if "." not in name and not hasattr(module, "__path__"):
        return
    try:
        getattr(importlib.import_module(f"{__package__}.{adapter}"), patch)()
    except (HooksMoved, ImportError) as moved:
        warn_once(name, f"this version of {name} is not supported, and runs as usual ({moved})")
