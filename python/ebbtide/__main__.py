"""The `ebbtide` command."""

import os
import signal
import sys

from ebbtide import _native
from ebbtide._process import job


def _undo_python_startup() -> None:
    """`ebbtide run` passes this process on to the program, which must find it as we did."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        entries = []
    inherited = {name: value for name, _, value in entries}
    for name in (b"LC_CTYPE", job.VARIABLE.encode()):
        if name in inherited:
            os.environb[name] = inherited[name]
        else:
            os.environb.pop(name, None)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def main() -> int:
    if sys.argv[1:2] == ["ray"]:
        from ebbtide import _ray_command

        return _ray_command.main(sys.argv[2:])
    _undo_python_startup()
    return _native.main(sys.argv, job.launcher())


if __name__ == "__main__":
    sys.exit(main())
