"""A container with a 64 MiB /dev/shm, in which a test runs one command after another."""

import contextlib
import os
import platform
import sys
from pathlib import Path

from support import EBBTIDE, PATIENCE, ROOT, boxed, eventually, is_running, need, run, started

PROGRAMS = Path(__file__).with_name("programs")
RUN = [EBBTIDE, "run", "--shm", "--"]
NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
UNPRIVILEGED = [sys.executable, "-S", ROOT / "scripts" / "unprivileged"]


class Box(contextlib.ExitStack):
    def __enter__(self):
        need(os.geteuid() == 0 and platform.machine() == "x86_64", "root, on x86-64")
        keep_open = ["sh", "-c", "echo; read line"]
        outer = self.enter_context(started([*boxed("64m"), *keep_open]))
        assert outer.stdout.readline()
        self.init = int(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text())
        self.enter = ["nsenter", f"--target={self.init}", "--mount", "--net", "--pid"]
        self.dev_shm = Path(f"/proc/{self.init}/root/dev/shm")
        return self

    def run(self, *command, **options):
        """With the rights of a default Docker container."""
        return run([*self.enter, *UNPRIVILEGED, *command], **{"timeout": 180} | options)

    def as_host(self, *command, **options):
        return run([*self.enter, *command], **options)

    def job(self, script, **options):
        return self.run(*RUN, "sh", "-ec", script, **options)

    def start(self, *command, **options):
        """Returns when the command has printed a line."""
        process = self.enter_context(started([*self.enter, *UNPRIVILEGED, *command], **options))
        assert process.stdout.readline(), process.stderr.read()
        return process

    def open_python_to_others(self):
        """Covers, in the box alone, each private folder above the Python and the checkout."""
        needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)]
        private = {top for path in needed for top in path.parents if not top.stat().st_mode & 1}
        hidden = list(enumerate((path for path in needed if private & {*path.parents}), 3))
        steps = [f"exec {number}<'{path}'" for number, path in hidden]
        steps += [f"mkdir -p '{top}'; mount -t tmpfs none '{top}'" for top in sorted(private)]
        for number, path in hidden:
            steps += [f"mkdir -p '{path}'; mount -c --bind /proc/self/fd/{number} '{path}'"]
        self.as_host("sh", "-ec", "\n".join(steps))

    def processes(self):
        """The name of each, by its id outside the box. Its first two are left out."""
        namespace, found = os.readlink(f"/proc/{self.init}/ns/pid"), {}
        for home in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(home / "ns/pid") == namespace and is_running(home.name):
                    found[int(home.name)] = (home / "comm").read_text().strip()
        own = Path(f"/proc/{self.init}/task/{self.init}/children").read_text().split()[0]
        return {pid: name for pid, name in found.items() if pid not in (self.init, int(own))}

    def holders(self):
        """The one that waits, and then the one that serves."""
        pids = [pid for pid, name in self.processes().items() if name == "ebbtide-shm"]
        return sorted(pids, key=lambda pid: parent_of(pid) in pids)

    def await_quiet(self):
        assert eventually(lambda: not self.processes(), PATIENCE), self.processes()


def parent_of(pid):
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
