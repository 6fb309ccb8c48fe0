"""Which job this process belongs to, and how to start a keeper for it."""

import multiprocessing
import os
import sys

from ebbtide import _native

VARIABLE = "EBBTIDE_JOB"

# Loads the extension alone, which starts several times faster than the package.
_KEEPER = """\
import sys, _imp, _frozen_importlib as importlib
native = _imp.create_dynamic(importlib.ModuleSpec("ebbtide._native", None, origin=sys.argv[1]))
_imp.exec_dynamic(native)
sys.exit(native.main(["ebbtide", "keeper"], []))"""

_current: str | None = None


def current() -> str:
    """The job, which descendants inherit through the environment."""
    global _current
    if _current is None:
        inherited = os.environ.get(VARIABLE, "")
        _current = inherited if _native.is_job(inherited) else _derive()
        os.environ[VARIABLE] = _current
    return _current


def _derive() -> str:
    # A worker may import ebbtide before its parent does. Both then arrive at the same job,
    # from the random key that multiprocessing hands down.
    parent = multiprocessing.parent_process()
    root_pid = parent.pid if parent is not None and parent.pid else os.getpid()
    return _native.derive_job(bytes(multiprocessing.current_process().authkey), root_pid)


def launcher() -> list[str]:
    """The command line that starts a keeper."""
    command = os.environ.get("EBBTIDE_COMMAND")
    is_embedded = not sys.executable or getattr(sys, "frozen", False) or "uwsgi" in sys.modules
    if command or is_embedded:
        return [command or "ebbtide", "keeper"]
    # -E would also drop PYTHONHOME, which some interpreters cannot start without.
    isolation = "-P" if "PYTHONHOME" in os.environ else "-I"
    return [sys.executable, isolation, "-S", "-c", _KEEPER, _native.__file__]


# Settled before any child starts. A spawned worker that is still importing the main module does
# not know its parent yet, and settles on first use.
if not getattr(multiprocessing.current_process(), "_inheriting", False):
    current()
