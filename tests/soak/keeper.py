"""The keeper as the kernel shows it, and what it may hold at rest."""

import contextlib
import mmap
import os
from pathlib import Path

from support import ALLOWANCE_BYTES, MIB, PARTS, keeper_of, kernel_bytes, memory_bytes

MAX_HEAP_BYTES = 48 * MIB


class Keeper:
    def __init__(self, store, spill_dir):
        self._store, self.pid = store, keeper_of(store)
        self._proc = Path(f"/proc/{self.pid}")
        descriptors = self._descriptors()
        self._first_descriptors = len(descriptors)
        self._spill_file = next(p for p, to in descriptors.items() if to.startswith(spill_dir))
        self.damaged_pages = 0

    def _descriptors(self):
        found = {}
        for path in (self._proc / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found[path] = os.readlink(path)
        return found

    def disk_bytes(self):
        """What it has written and read so far."""
        figures = dict(line.split(": ") for line in (self._proc / "io").read_text().splitlines())
        return int(figures["write_bytes"]), int(figures["read_bytes"])

    def heap_bytes(self):
        return memory_bytes(self.pid)["Pss_Anon"]

    def damage_disk(self, dice):
        """Overwrites a page of what has been spilled, if anything has."""
        with contextlib.suppress(OSError), mmap.mmap(-1, mmap.PAGESIZE) as page:
            file = os.open(self._spill_file, os.O_WRONLY | os.O_DIRECT)
            try:
                start = os.lseek(file, dice.randint(0, os.fstat(file).st_size), os.SEEK_DATA)
                os.pwrite(file, page, start - start % len(page))
                self.damaged_pages += 1
            finally:
                os.close(file)

    def unreturned(self):
        """What an empty store should have given back by itself. Asking it would prompt it."""
        if (backed := kernel_bytes(self.pid)) > ALLOWANCE_BYTES:
            return f"the kernel still backs {backed} bytes of an empty store"
        # A page may have been damaged just after it was punched.
        allowed = MIB + self.damaged_pages * mmap.PAGESIZE
        if (on_disk := 512 * self._spill_file.stat().st_blocks) > allowed:
            return f"an empty store still has {on_disk} bytes on disk"
        return None

    def left_over(self, members):
        """What an empty store still holds after a trim."""
        self._store.trim()
        stats, backed = self._store.stats(), kernel_bytes(self.pid)
        expected = dict.fromkeys(["objects", "names", "spilled_bytes", *PARTS], 0)
        expected |= {"members": members, "backed_bytes": backed, "bookkeeping_bytes": backed}
        if wrong := {key: stats[key] for key in expected if stats[key] != expected[key]}:
            return f"with {members} members and {backed} bytes, an empty store has {wrong}"
        if backed > MIB:
            return f"the table of an empty store has {backed} bytes"
        if (heap := self.heap_bytes()) > MAX_HEAP_BYTES:
            return f"the keeper's heap has {heap} bytes"
        return None

    def extra_descriptors(self):
        """For when only the first members are left. The supervisor may have dialled again."""
        descriptors = self._descriptors()
        if len(descriptors) > self._first_descriptors + 1:
            return f"the keeper has these descriptors: {sorted(descriptors.values())}"
        return None
