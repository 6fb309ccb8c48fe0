"""What the soak's processes tell each other, in plain shared memory that no death can lock."""

import ctypes
import mmap
import os
import traceback
import zlib

from soak.cargo import KEYS, Fault

FAMILIES = 8
# A family is a worker, its second thread, and the child that it forks.
LEADER, THREAD, TWIN = range(3)
SEATS = 3 * FAMILIES
FIGURES = (
    "objects",
    "bytes",
    "checks",
    "messages",
    "forks",
    "kills",
    "stale_refs",
    "refused_by_store",
    "refused_by_cgroup",
    "found_damaged",
)


class Seat(ctypes.Structure):
    """Written by one thread at a time. Its counts go on from one occupant to the next."""

    _fields_ = [
        (name, ctypes.c_int64)
        # A message is in doubt while a call has it, and for good if that call is killed.
        for name in ("is_busy", "steps", "last_serial", "in_doubt", *FIGURES)
    ]


class Notice(ctypes.Structure):
    """A few bytes that any process may overwrite, or die in the middle of."""

    _fields_ = (("crc", ctypes.c_uint32), ("length", ctypes.c_uint8), ("data", ctypes.c_char * 123))

    def post(self, data):
        self.length, self.crc = len(data), zlib.crc32(data)
        memoryview(self).cast("B")[5 : 5 + len(data)] = data

    def read(self):
        data = bytes(self)[5 : 5 + self.length]
        return data if zlib.crc32(data) == self.crc else b""


class Board(ctypes.Structure):
    _fields_ = (
        ("is_resting", ctypes.c_bool),
        ("is_disk_damaged", ctypes.c_bool),
        ("seats", Seat * SEATS),
        # Plain pickles of refs, which keep nothing alive.
        ("notices", Notice * 512),
        # For each key, the serial number of the message that carries it, or zero.
        ("in_flight", ctypes.c_uint32 * KEYS),
    )

    @classmethod
    def shared(cls):
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    def total(self, figure):
        return sum(getattr(seat, figure) for seat in self.seats)


def describe(error):
    kind = "" if isinstance(error, Fault) else f"unexpected error: {type(error).__name__}: "
    where = "".join(traceback.format_tb(error.__traceback__))
    return f"{kind}{error}\nIn process {os.getpid()}:\n{where}"


class Alarm:
    """Carries the first fault that any process sees to the supervisor."""

    def __init__(self):
        self._read, self._write = os.pipe2(os.O_NONBLOCK)

    def sound(self, error):
        os.write(self._write, f"{describe(error)}\0".encode())

    def check(self):
        try:
            reports = os.read(self._read, 1 << 16)
        except BlockingIOError:
            return
        raise Fault(reports.split(b"\0")[0].decode(errors="replace"))
