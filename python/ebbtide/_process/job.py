"""Which job this process belongs to, and how to start a keeper for it."""

import contextlib
import multiprocessing
import os

from _ebbtide_command import keeper_launcher
from ebbtide import _native

VARIABLE = "EBBTIDE_JOB"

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
    return _native.derive_job(bytes(multiprocessing.current_process().authkey), _root_pid())


def _root_pid() -> int:
    """The topmost process that this one descends from through multiprocessing."""
    parent = multiprocessing.parent_process()
    if parent is None or not parent.pid:
        return os.getpid()
    pid = parent.pid
    # The identity has a number for each generation, but only the kernel knows their ids.
    with contextlib.suppress(OSError):
        for _ in multiprocessing.current_process()._identity[1:]:
            above = _parent_of(pid)
            is_served = _is_from_forkserver(pid)
            while _is_from_forkserver(above):
                above = _parent_of(above)
            # An orphan's new parent is no part of the job.
            if not os.path.samefile(f"/proc/{above}/exe", "/proc/self/exe"):
                break
            pid = above
            # One forkserver starts all generations, so there is nothing left to count.
            if is_served:
                break
    return pid


def _parent_of(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return int(stat.read().rpartition(b")")[2].split()[1])


def _is_from_forkserver(pid: int) -> bool:
    with open(f"/proc/{pid}/cmdline", "rb") as command:
        return b"from multiprocessing.forkserver import main" in command.read()


def launcher() -> list[str]:
    """The command line that starts a keeper."""
    return keeper_launcher(_native.__file__)


# Settled before any child starts. A spawned worker that is still importing the main module does
# not know its parent yet, and settles on first use.
if not getattr(multiprocessing.current_process(), "_inheriting", False):
    current()
