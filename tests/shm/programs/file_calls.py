"""Makes seeded sequences of file calls under /dev/shm, and prints each with its outcome.

Usage: file_calls.py SEEDS [UID]. With a UID, it becomes that user first.
"""

import errno
import fcntl
import mmap
import os
import random
import shutil
import stat
import sys

STEPS = 150
NAMES = ["a", "b", "c", "d", "d/a", "d/b", "e", "e/a", "a/a", "b/", "d/../c", "x" * 255, "y" * 256]
FLAGS = [os.O_CREAT] * 4 + [os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW, os.O_NONBLOCK]
MODES = [0o600, 0o644, 0o666, 0o400, 0o200, 0o755, 0]
SIZES = [0, 1, 100, 4096, 70_000, 3 << 20]


class Calls:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.root = f"/dev/shm/{seed}"
        os.mkdir(self.root)
        os.chdir(self.root)
        self.folder = os.open(".", os.O_RDONLY)
        self.device = os.fstat(self.folder).st_dev
        self.open_files = []
        self.words = []

    def said(self, value):
        self.words.append(value)
        return value

    def path(self):
        return self.said(self.pick(["", f"{self.root}/"]) + self.pick(NAMES[: self.pick([3, 99])]))

    def at(self):
        return self.pick([None, self.folder])

    def follow(self):
        return self.said(self.pick([True, False]))

    def file(self):
        return self.said(self.pick(self.open_files or [999]))

    def shown(self, status):
        is_file = stat.S_ISREG(status.st_mode)
        size = (status.st_size, status.st_blocks) if is_file else None
        same = [file for file in self.open_files if os.path.samestat(os.fstat(file), status)]
        owner = (status.st_uid, status.st_gid)
        return oct(status.st_mode), status.st_nlink, owner, size, same, status.st_dev == self.device

    def do_open(self):
        flags = self.pick([os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR])
        for flag in self.random.sample(FLAGS, self.pick([0, 1, 2, 3])):
            flags |= flag
        flags = self.pick([flags] * 12 + [os.O_DIRECTORY, os.O_PATH | os.O_NOFOLLOW])
        file = os.open(self.path(), self.said(flags), self.pick(MODES), dir_fd=self.at())
        self.open_files.append(file)
        # The second is a trace of how the file was found, which nothing reads.
        return file, fcntl.fcntl(file, fcntl.F_GETFL) & ~os.O_NOFOLLOW

    do_open_again = do_open_more = do_open_yet_more = do_open

    def do_temporary(self):
        file = os.open(self.pick([".", "d"]), os.O_TMPFILE | os.O_RDWR, 0o600)
        self.open_files.append(file)
        if self.follow():
            os.link(f"/proc/self/fd/{file}", self.path(), dst_dir_fd=self.folder)
        return self.shown(os.fstat(file))

    def do_close(self):
        os.close(file := self.file())
        self.open_files.remove(file)

    def do_write(self):
        return os.write(self.file(), self.random.randbytes(7) * (self.pick(SIZES) // 7))

    def do_read(self):
        return os.pread(self.file(), 16, self.pick(SIZES))

    def do_read_by_name(self):
        with open(self.path(), "rb") as file:
            return file.read(16)

    def do_map(self):
        with mmap.mmap(self.file(), 0) as memory:
            before, memory[-1] = memory[-1], self.random.randrange(256)
            return len(memory), before

    def do_truncate(self):
        os.truncate(self.pick([self.path, self.file])(), self.pick(SIZES))

    def do_allocate(self):
        os.posix_fallocate(self.file(), self.pick(SIZES), self.pick(SIZES))

    def do_lock(self):
        kind = self.pick([fcntl.LOCK_SH, fcntl.LOCK_EX]) | fcntl.LOCK_NB
        self.pick([fcntl.flock, fcntl.lockf])(self.file(), self.pick([kind, kind, fcntl.LOCK_UN]))

    def do_stat(self):
        return self.shown(os.stat(self.path(), dir_fd=self.at(), follow_symlinks=self.follow()))

    def do_fstat(self):
        return self.shown(os.fstat(self.file()))

    def do_access(self):
        wanted = self.pick([os.F_OK, os.R_OK, os.W_OK, os.X_OK])
        return os.access(self.path(), wanted, follow_symlinks=self.follow())

    def do_chmod(self):
        os.chmod(self.pick([self.path, self.file])(), self.pick(MODES) | 0o100)

    def do_chown(self):
        os.chown(self.path(), self.pick([-1, 0, 7]), -1, follow_symlinks=self.follow())

    def do_utime(self):
        path, follow = self.path(), self.follow()
        os.utime(path, (5, self.random.randrange(99)), follow_symlinks=follow)
        return os.stat(path, follow_symlinks=follow).st_mtime

    def do_rename(self):
        os.rename(self.path(), self.path(), src_dir_fd=self.at())

    def do_link(self):
        os.link(self.path(), self.path(), src_dir_fd=self.at(), follow_symlinks=self.follow())

    def do_symlink(self):
        os.symlink(self.path(), self.path())

    def do_readlink(self):
        return os.readlink(self.path(), dir_fd=self.at())

    def do_realpath(self):
        return os.path.realpath(self.path())

    def do_unlink(self):
        os.unlink(self.path(), dir_fd=self.at())

    def do_mkdir(self):
        os.mkdir(self.said(self.pick(["d", "e"])))

    def do_rmdir(self):
        os.rmdir(self.path())

    def do_umask(self):
        os.umask(self.pick([0, 0o022, 0o077]))

    def do_copy(self):
        shutil.copy2(self.path(), self.path(), follow_symlinks=self.follow())

    def do_list(self):
        with os.scandir(self.pick([".", self.root, "d", "a"])) as entries:
            return sorted(
                (entry.name, entry.is_symlink(), entry.inode() == os.lstat(entry).st_ino)
                for entry in entries
            )


if len(sys.argv) > 2:
    os.setuid(int(sys.argv[2]))
CALLS = [name for name in dir(Calls) if name.startswith("do_")]
for seed in range(int(sys.argv[1])):
    calls = Calls(seed)
    for _ in range(STEPS):
        name = calls.pick(CALLS)
        try:
            outcome = getattr(calls, name)()
        except (OSError, ValueError) as error:
            outcome = errno.errorcode.get(getattr(error, "errno", None), type(error).__name__)
        print(seed, name, calls.words, outcome)
        calls.words.clear()
    for file in [calls.folder, *calls.open_files]:
        os.close(file)
    shutil.rmtree(calls.root, ignore_errors=True)
