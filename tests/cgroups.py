"""A real memory cgroup, v1 or v2, below the one that the tests run in."""

import contextlib
import os
import uuid
from pathlib import Path

from support import PATIENCE, eventually, need


class Cgroup:
    def __init__(self, directory):
        self.directory = directory
        self._is_v1 = (directory / "memory.limit_in_bytes").exists()

    def enter(self):
        """Moves the calling process in, with the children that it starts from now on."""
        (self.directory / "cgroup.procs").write_text(str(os.getpid()))

    def shmem_bytes(self):
        """The cgroup's share of Shmem, which the machine's other programs cannot disturb."""
        return self._figure("memory.stat", "total_shmem" if self._is_v1 else "shmem")

    def usage_bytes(self):
        file = "memory.usage_in_bytes" if self._is_v1 else "memory.current"
        return int((self.directory / file).read_text())

    def set_limit(self, limit_bytes):
        file = "memory.limit_in_bytes" if self._is_v1 else "memory.max"
        (self.directory / file).write_text(str(limit_bytes))

    def oom_kills(self):
        return self._figure("memory.oom_control" if self._is_v1 else "memory.events", "oom_kill")

    def _figure(self, file, key):
        lines = (self.directory / file).read_text().splitlines()
        return int(dict(line.split() for line in lines)[key])


def _own_directory():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = {key: path for _, key, path in (line.split(":", 2) for line in lines)}
    top = "/sys/fs/cgroup/memory" if "memory" in paths else "/sys/fs/cgroup"
    own = Path(top + paths.get("memory", paths.get("", "")))
    # A container may be shown a path from outside its own mount.
    return own if own.is_dir() else Path(top)


def _remove(directory):
    with contextlib.suppress(OSError):
        directory.rmdir()
    return not directory.exists()


@contextlib.contextmanager
def memory_cgroup(limit_bytes, *, below=None):
    """With no limit of its own if `limit_bytes` is None."""
    parent = _own_directory() if below is None else below.directory
    directory = parent / f"ebbtide-test-{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        directory.mkdir()
    try:
        files = [directory / "memory.limit_in_bytes", directory / "memory.max"]
        limit = next(filter(Path.exists, files), None)
        need(limit or (below and directory.exists()), "the right to create a memory cgroup")
        if limit_bytes is not None:
            limit.write_text(str(limit_bytes))
        yield Cgroup(directory)
    finally:
        # A keeper takes a moment to follow its job.
        assert eventually(lambda: _remove(directory), PATIENCE), f"{directory} is still in use"
