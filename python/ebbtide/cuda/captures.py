"""Keeps our calls to the driver apart from the program's captures of CUDA graphs.

An event that is recorded for a whole context invalidates any capture in that context.
"""

import functools
import os
import sys
import threading
import weakref
from typing import Any

# Held for each call to the driver, so that no capture begins meanwhile.
lock = threading.RLock()
# The graphs that are being captured. There are no calls while there are any.
under_way: weakref.WeakSet[Any] = weakref.WeakSet()

# JAX's CUDA plugins. They capture as they compile and run, on streams that nobody else can see.
_JAX_PLUGINS = (
    "jax_cuda12_plugin",
    "jax_cuda13_plugin",
    "jax_plugins.xla_cuda12",
    "jax_plugins.xla_cuda13",
)

_is_watching = False


def may_be_hidden() -> bool:
    """Whether a capture could be under way at any time, with no sign of it."""
    return any(name in sys.modules for name in _JAX_PLUGINS)


def watch() -> None:
    """Does nothing until the program has imported torch."""
    global _is_watching
    graph = getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)
    if _is_watching or graph is None:
        return
    _is_watching = True
    graph.capture_begin = _beginning(graph.capture_begin)
    for name in ("capture_end", "capture_end_pre"):
        if hasattr(graph, name):
            setattr(graph, name, _ending(getattr(graph, name)))


def _beginning(stock: Any) -> Any:
    @functools.wraps(stock)
    def begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        with lock:
            result = stock(self, *args, **kwargs)
            under_way.add(self)
        return result

    return begin


def _ending(stock: Any) -> Any:
    @functools.wraps(stock)
    def end(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(self, *args, **kwargs)
        finally:
            under_way.discard(self)

    return end


def _reset_lock() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
