"""Usage: gvisor.py COMMAND...

Runs COMMAND where memory files are as gVisor has them: `st_blocks` is the whole size, no hole can
be punched or sought, and `madvise` backs nothing.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import sys
import threading
from errno import EINVAL, EOPNOTSUPP

from pretend import ALLOW, AT_LEAST, EQUALS, FAIL, FALLOC_FL_PUNCH_HOLE, Condition

NOTIFY, CONTINUE = 0x7FC00000, 1
RECEIVE, SEND = 0xC0502100, 0xC0182101
MADV_POPULATE_READ = 22
# In `struct stat`, on x86-64 and on arm64.
SIZE_OFFSET, BLOCKS_OFFSET, STAT_BYTES = 48, 64, 128
RULES = [
    ("fstat", NOTIFY, None),
    ("fallocate", FAIL | EOPNOTSUPP, Condition(1, AT_LEAST, (FALLOC_FL_PUNCH_HOLE, 0))),
    ("lseek", FAIL | EINVAL, Condition(2, EQUALS, (os.SEEK_DATA, 0))),
    ("madvise", FAIL | EINVAL, Condition(2, AT_LEAST, (MADV_POPULATE_READ, 0))),
]


def load_filter():
    """Returns the descriptor at which each `fstat` waits."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
    for name, action, condition in RULES:
        call = seccomp.seccomp_syscall_resolve_name(name.encode())
        when = condition and ctypes.byref(condition)
        assert seccomp.seccomp_rule_add_array(rules, action, call, bool(when), when) == 0, name
    assert seccomp.seccomp_load(rules) == 0
    return seccomp.seccomp_notify_fd(rules)


def has_answered(thread, descriptor, address):
    path = f"/proc/{thread}/fd/{ctypes.c_int(descriptor).value}"
    stat = ctypes.create_string_buffer(2 * STAT_BYTES)
    with contextlib.suppress(OSError):
        if os.readlink(path).startswith("/memfd:") and not ctypes.CDLL(None).stat(
            path.encode(), stat
        ):
            (size,) = struct.unpack_from("q", stat, SIZE_OFFSET)
            struct.pack_into("q", stat, BLOCKS_OFFSET, -(-size // 512))
            with open(f"/proc/{thread}/mem", "wb", buffering=0) as memory:
                return os.pwrite(memory.fileno(), stat[:STAT_BYTES], address)
    return False


def answer(calls):
    while True:
        with contextlib.suppress(OSError):
            fcntl.ioctl(calls, RECEIVE, call := bytearray(80))
            number, thread, descriptor, address = struct.unpack_from("QI20xQQ", call)
            flags = 0 if has_answered(thread, descriptor, address) else CONTINUE
            fcntl.ioctl(calls, SEND, struct.pack("QqiI", number, 0, 0, flags))


def main():
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        socket.send_fds(theirs, [b"."], [load_filter()])
        os.execvp(sys.argv[1], sys.argv[1:])
    theirs.close()
    threading.Thread(target=answer, args=socket.recv_fds(ours, 1, 1)[1], daemon=True).start()
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    main()
