"""The `ebbtide` command, and the command line that starts a keeper.

It lies outside the package and loads the extension alone. That starts sooner, and the watcher that
`run` forks keeps this heap for as long as the job runs.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys
from importlib.machinery import PathFinder

_NATIVE = "ebbtide._native"
# Python's start, or the package's, may have set these.
_STARTUP_VARIABLES = b"LC_CTYPE", b"EBBTIDE_JOB"

_KEEPER = """\
import sys, _imp, _frozen_importlib as importlib
native = _imp.create_dynamic(importlib.ModuleSpec("ebbtide._native", None, origin=sys.argv[1]))
_imp.exec_dynamic(native)
sys.exit(native.main(["ebbtide", "keeper"], []))"""


def keeper_launcher(native_path: str) -> list[str]:
    command = os.environ.get("EBBTIDE_COMMAND")
    is_embedded = not sys.executable or getattr(sys, "frozen", False) or "uwsgi" in sys.modules
    if command or is_embedded:
        return [command or "ebbtide", "keeper"]
    # -E would also drop PYTHONHOME, which some interpreters cannot start without.
    isolation = "-P" if "PYTHONHOME" in os.environ else "-I"
    return [sys.executable, isolation, "-S", "-c", _KEEPER, native_path]


def _undo_python_startup() -> None:
    """`ebbtide run` passes this process on to the program, which must find it as we did."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        entries = []
    inherited = {name: value for name, _, value in entries}
    for name in _STARTUP_VARIABLES:
        if name in inherited:
            os.environb[name] = inherited[name]
        else:
            os.environb.pop(name, None)
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)


def main() -> int:
    if sys.argv[1:2] == ["ray"]:
        return int(__import__("ebbtide._ray_command", fromlist=["main"]).main(sys.argv[2:]))
    native = sys.modules.get(_NATIVE)
    if native is None:
        spec = PathFinder.find_spec(_NATIVE, [os.path.join(os.path.dirname(__file__), "ebbtide")])
        if not (spec and spec.loader and (native := spec.loader.create_module(spec))):
            raise ModuleNotFoundError(f"{_NATIVE} is missing: install ebbtide again")
        spec.loader.exec_module(native)
        native.__file__ = spec.origin
    _undo_python_startup()
    return int(native.main(sys.argv, keeper_launcher(str(native.__file__))))
