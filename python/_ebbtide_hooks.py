"""Patches each framework as the program imports it, and imports none itself.

Under `ebbtide run`, `ebbtide.pth` loads this module into every interpreter. A `.pth` file
survives a reset PYTHONPATH and `python -I`, where a sitecustomize module would not. It lies
outside the package, so that a program with no use for the store does not pay for importing it.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

RUN_VARIABLE = "EBBTIDE_RUN"
PROGRAM_VARIABLE = "EBBTIDE_PROGRAM"
PIN_VARIABLE = "EBBTIDE_PIN"

# A module, and the adapter and function that patch it.
PATCHES = {
    "multiprocessing.queues": ("multiprocessing", "patch_queues"),
    "multiprocessing.pool": ("multiprocessing", "patch_pool"),
    "multiprocessing.connection": ("bypasses", "patch_connection"),
    "multiprocessing.shared_memory": ("bypasses", "patch_shared_memory"),
    "concurrent.futures.process": ("multiprocessing", "patch_executor"),
    "multiprocess.queues": ("multiprocess", "patch_queues"),
    "multiprocess.pool": ("multiprocess", "patch_pool"),
    "torch": ("torch.loader", "patch_torch"),
    "torchdata.stateful_dataloader": ("torch.loader", "patch_torchdata"),
    "torchdata.nodes": ("torch.loader", "patch_nodes"),
    "grain": ("grain.batches", "patch_grain"),
    "joblib": ("joblib", "patch_joblib"),
}

# The pid of the program that `ebbtide run` became.
_program = os.environ.get(PROGRAM_VARIABLE)
_is_attached = False


def _patch(name: str, module: ModuleType) -> None:
    try:
        adapters = __import__("ebbtide.adapters._patching", fromlist=["apply"])
    except ImportError as error:
        # As in a subinterpreter, which cannot load the extension.
        report(f"notice {name} runs as usual: {error}")
        return
    adapters.apply(*PATCHES[name], module)


class _PatchingLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _patch(self._spec.name, module)


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in PATCHES:
            return None
        finders: list[Any] = sys.meta_path
        for finder in finders[finders.index(cls) + 1 :]:
            spec: ModuleSpec | None = getattr(finder, "find_spec", lambda *_: None)(
                name, path, target
            )
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _PatchingLoader(spec)  # type: ignore[assignment]
                return spec
        return None


def install() -> None:
    if _Finder in sys.meta_path:
        return
    sys.meta_path.insert(0, _Finder)
    os.environ.setdefault(RUN_VARIABLE, "1")
    for name in [name for name in PATCHES if name in sys.modules]:
        _patch(name, sys.modules[name])


def attach() -> None:
    """Installs the hooks, and tells `ebbtide run` that it has reached a Python."""
    global _is_attached
    # A virtual environment's `.pth` files can run twice, and only one farewell is answered.
    if _is_attached:
        return
    _is_attached = True
    install()
    report("attached")
    if _program == str(os.getpid()):
        import atexit

        atexit.register(_await_watcher)


def _await_watcher() -> None:
    """A container ends with its program, so the watcher has to finish before that."""
    if _program == str(os.getpid()):
        report("exiting", await_answer=True)


def report(message: str, await_answer: bool = False) -> None:
    """Sends a line to the process that `ebbtide run` left watching, if it is still there."""
    import _socket

    try:
        line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            line.settimeout(1.0)
            line.bind("")
            line.connect("\0" + os.environ.get(RUN_VARIABLE, ""))
            line.send(message.encode(errors="replace")[:1024])
            if await_answer:
                line.recv(1)
        finally:
            line.close()
    except OSError:
        pass
