"""Usage: pretend.py MACHINE COMMAND...

Runs COMMAND, and all that it starts, under a seccomp filter that answers as that machine would.
"""

import ctypes
import os
import signal
import sys
from errno import EACCES, EFAULT, EINTR, EINVAL, ENOSYS, ENOTTY, EOPNOTSUPP, EPERM

ALLOW, FAIL = 0x7FFF0000, 0x00050000
EQUALS, AT_LEAST = 4, 5

# From Linux 5.1 on, a new call has the same number on every architecture.
SINCE_5_1 = range(424, 480)
SINCE_3_18 = ["statx", "rseq", "membarrier", "copy_file_range", "preadv2", "pwritev2", "mlock2"]
CLONE3 = 435
FUTEX_WAKE = 1
MADV_WIPEONFORK, MADV_COLLAPSE = 18, 25
MFD_CLOEXEC_AND_SEALING, MFD_HUGETLB = 3, 4
FALLOC_FL_PUNCH_HOLE = 2
PR_GET_AUXV = 0x41555856
PROCMAP_QUERY = 0xC0686611
F_OFD_GETLK, F_OFD_SETLK = 36, 37


def nothing_new(unknown_call, unknown_option):
    return [
        # Whatever else it refuses, a filter must answer this, or glibc starts no thread.
        (CLONE3, ENOSYS),
        *((call, unknown_call) for call in [*SINCE_5_1, *SINCE_3_18] if call != CLONE3),
        ("madvise", unknown_option, 2, AT_LEAST, MADV_WIPEONFORK),
        ("memfd_create", unknown_option, 1, AT_LEAST, MFD_HUGETLB),
        ("prctl", unknown_option, 0, EQUALS, PR_GET_AUXV),
        ("ioctl", ENOTTY, 1, EQUALS, PROCMAP_QUERY),
    ]


# A call, its error, and perhaps a condition on one argument.
MACHINES = {
    "Linux 3.17": nothing_new(ENOSYS, EINVAL),
    "Linux 5.14": [("madvise", EINVAL, 2, EQUALS, MADV_COLLAPSE)],
    "vm.memfd_noexec=2": [("memfd_create", EACCES, 1, EQUALS, MFD_CLOEXEC_AND_SEALING)],
    # A signal arrives before any long call has finished.
    "an old kernel and a profiler": [
        *nothing_new(ENOSYS, EINVAL),
        ("fallocate", EINTR, 3, AT_LEAST, 1 << 20),
    ],
    "a strict sandbox": [*nothing_new(EPERM, EPERM), ("set_robust_list", EPERM)],
    # The way in which a page of the table is backed, as strict overcommit would refuse it.
    "nothing left to commit": [("futex", EFAULT, 1, EQUALS, FUTEX_WAKE)],
    "no memfd": [("memfd_create", ENOSYS)],
    "no holes": [("fallocate", EOPNOTSUPP, 1, AT_LEAST, FALLOC_FL_PUNCH_HOLE)],
    "no file locks": [("fcntl", EINVAL, 1, EQUALS, lock) for lock in (F_OFD_GETLK, F_OFD_SETLK)],
}


class Condition(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("test", ctypes.c_int), ("to", ctypes.c_uint64 * 2))


def pretend(machine):
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
    for call, error, *when in MACHINES[machine]:
        if isinstance(call, str):
            call = seccomp.seccomp_syscall_resolve_name(call.encode())
        condition = ctypes.byref(Condition(*when[:2], (when[2], 0))) if when else None
        added = seccomp.seccomp_rule_add_array(rules, FAIL | error, call, bool(when), condition)
        assert added == 0, call
    assert seccomp.seccomp_load(rules) == 0


if __name__ == "__main__":
    pretend(sys.argv[1])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(sys.argv[2], sys.argv[2:])
