"""A stand-in for libcuda, which notes a fault wherever a real GPU would read the wrong bytes.

Like the real driver, it takes references to the pages that are registered, and reads those and
not whatever the address shows later. A copy ends as late as the program's own calls allow.
"""

import collections
import ctypes
import dataclasses
import functools
import mmap
import os
import sys
import threading
import time
import zlib
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

from ebbtide.cuda import driver

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED = 1, 2, 3
INVALID_HANDLE, NOT_READY, ALREADY_REGISTERED = 400, 600, 712
NOT_SUPPORTED, CAPTURE_UNSUPPORTED, CAPTURE_IMPLICIT = 801, 900, 906
READ_ONLY_HOST_REGISTER_SUPPORTED, STREAM_LEGACY, CAPTURE_MODE_RELAXED = 113, 1, 2
PORTABLE, READ_ONLY = 0x1, 0x8
PAGE = mmap.PAGESIZE
FIRST_CONTEXT = 0x7F00_0000_0000

libc = ctypes.CDLL(None)


def permissions(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, flags = line.split()[:2]
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return flags


class Pages:
    """A registered range. A pipe holds references to a sample of its pages."""

    def __init__(self, address, nbytes):
        self.address, self.nbytes = address, nbytes
        self._samples = range(address, address + nbytes, PAGE)[:: nbytes // PAGE // 16 + 1]
        self._pipe, inlet = os.pipe()
        for page in self._samples:
            assert libc.vmsplice(inlet, (c_size_t * 2)(page, PAGE), c_size_t(1), 0) == PAGE
        os.close(inlet)

    def close(self):
        os.close(self._pipe)

    def __contains__(self, address):
        return self.address <= address < self.address + self.nbytes

    def damage(self):
        if permissions(self.address)[3] != "s":
            return "copy-on-write while registered"
        is_backed = ctypes.create_string_buffer(self.nbytes // PAGE)
        assert libc.mincore(c_void_p(self.address), c_size_t(self.nbytes), is_backed) == 0
        return "punched while registered" if 0 in is_backed.raw else None

    def is_stale(self):
        outlet, inlet = os.pipe()
        nbytes = libc.tee(self._pipe, inlet, c_size_t(len(self._samples) * PAGE), 0)
        held = os.read(outlet, nbytes)
        os.close(outlet)
        os.close(inlet)
        return held != b"".join(ctypes.string_at(page, PAGE) for page in self._samples)


@dataclasses.dataclass(eq=False)
class Copy:
    pages: Pages
    source: ctypes.Array
    checksum: int
    context: int
    due: float


def entry(*types):
    """Marks a function of the driver, with its arguments as cuda.h declares them."""

    def mark(function):
        function.prototype = ctypes.CFUNCTYPE(c_int, *types)
        return function

    return mark


class Gpu:
    def __init__(self, devices=2):
        self.faults = set()
        self.calls = collections.Counter()
        # Statuses to return, by the function's name.
        self.failing = {}
        self.active = {0}
        self.without_read_only = set()
        # The kind of stream that is being captured, in global mode: "blocking" or "non-blocking".
        self.capturing = None
        self.registered = {}
        self._devices = devices
        self._copies = []
        self.events = {}
        self._capture_modes = collections.defaultdict(int)
        self._stacks = collections.defaultdict(list)
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.library = type("Library", (), {})()
        for name, function in vars(Gpu).items():
            if hasattr(function, "prototype"):
                call = functools.partial(self._dispatch, function)
                setattr(self.library, name, function.prototype(call))
        driver.loaded_library = lambda: self.library

    def pages_at(self, address):
        with self._lock:
            return next((pages for pages in self.registered.values() if address in pages), None)

    def copy(self, address, nbytes, *, seconds=0.0, device=0):
        """Queues a copy to the device, on a stream that is busy for `seconds`."""
        with self._lock:
            self.active.add(device)
            pages = self.pages_at(address)
            if pages is None:
                return  # Pageable memory is read before the call returns.
            assert address + nbytes - 1 in pages
            source = (ctypes.c_char * nbytes).from_address(address)
            due = time.monotonic() + seconds
            self._copies.append(
                Copy(pages, source, zlib.crc32(source), FIRST_CONTEXT + device, due)
            )

    def synchronize(self):
        """Ends all copies, and returns the faults so far."""
        with self._lock:
            self._check(self.registered.values())
            self._end_copies(float("inf"))
            return self.faults

    def _check(self, ranges):
        self.faults.update(filter(None, (pages.damage() for pages in ranges)))

    def _end_copies(self, now):
        for copy in [copy for copy in self._copies if copy.due <= now]:
            self._end_copy(copy)

    def _end_copy(self, copy):
        self._copies.remove(copy)
        if zlib.crc32(copy.source) != copy.checksum:
            self.faults.add("reused during a copy")
        elif copy.pages.is_stale():
            self.faults.add("read an old page")

    def _dispatch(self, function, *arguments):
        if os.getpid() != self._pid:
            print(f"a forked child called {function.__name__}", file=sys.stderr)
            return NOT_INITIALIZED
        with self._lock:
            self.calls[function.__name__] += 1
            try:
                return self.failing.get(function.__name__) or function(self, *arguments) or 0
            except Exception as error:  # ctypes would only print it.
                self.faults.add(repr(error))
                return INVALID_VALUE

    @property
    def _stack(self):
        return self._stacks[threading.get_ident()]

    def _spoil_capture(self):
        if self.capturing:
            self.faults.add("invalidated a capture")
            return CAPTURE_UNSUPPORTED

    def _unsafe_call(self):
        is_relaxed = self._capture_modes[threading.get_ident()] == CAPTURE_MODE_RELAXED
        return None if is_relaxed else self._spoil_capture()

    @entry(c_int, POINTER(c_char_p))
    def cuGetErrorName(self, status, name):
        return INVALID_VALUE

    @entry(POINTER(c_int))
    def cuDeviceGetCount(self, count):
        count[0] = self._devices

    @entry(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    @entry(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        assert attribute == READ_ONLY_HOST_REGISTER_SUPPORTED
        value[0] = device not in self.without_read_only

    @entry(POINTER(c_int))
    def cuThreadExchangeStreamCaptureMode(self, mode):
        thread = threading.get_ident()
        mode[0], self._capture_modes[thread] = self._capture_modes[thread], mode[0]

    @entry(c_void_p, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, status):
        assert self._stack and stream == STREAM_LEGACY
        status[0] = 0
        return CAPTURE_IMPLICIT if self.capturing == "blocking" else 0

    @entry(c_int, POINTER(c_uint), POINTER(c_int))
    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        flags[0], active[0] = 0, device in self.active

    @entry(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        assert device in self.active, "created a context"
        context[0] = FIRST_CONTEXT + device

    @entry(c_void_p)
    def cuCtxPushCurrent_v2(self, context):
        assert context - FIRST_CONTEXT in self.active
        self._stack.append(context)

    @entry(POINTER(c_void_p))
    def cuCtxPopCurrent_v2(self, context):
        context[0] = self._stack.pop()

    @entry(c_void_p, c_size_t, c_uint)
    def cuMemHostRegister_v2(self, address, nbytes, flags):
        assert self._stack and flags & PORTABLE and (address | nbytes) % PAGE == 0
        assert bool(flags & READ_ONLY) == (permissions(address)[1] != "w")
        if flags & READ_ONLY and self.without_read_only:
            return NOT_SUPPORTED
        if status := self._unsafe_call():
            return status
        for other in self.registered.values():
            if address < other.address + other.nbytes and other.address < address + nbytes:
                return ALREADY_REGISTERED
        self.registered[address] = Pages(address, nbytes)
        self._check([self.registered[address]])

    @entry(c_void_p)
    def cuMemHostUnregister(self, address):
        assert self._stack
        if status := self._unsafe_call():
            return status
        pages = self.registered.pop(address)
        self._check([pages])
        for copy in [copy for copy in self._copies if copy.pages is pages]:
            self.faults.add("unregistered during a copy")
            self._end_copy(copy)
        pages.close()

    @entry(POINTER(c_void_p), c_uint)
    def cuEventCreate(self, event, flags):
        event[0] = self.calls["cuEventCreate"]
        self.events[event[0]] = self._stack[-1], []

    @entry(c_void_p)
    def cuEventDestroy_v2(self, event):
        del self.events[event]

    @entry(c_void_p, c_void_p)
    def cuCtxRecordEvent(self, context, event):
        if self.events[event][0] != context:
            return INVALID_HANDLE
        if status := self._spoil_capture():
            return status
        self.events[event] = context, [copy for copy in self._copies if copy.context == context]

    @entry(c_void_p)
    def cuEventQuery(self, event):
        if status := self._unsafe_call():
            return status
        self._end_copies(time.monotonic())
        return NOT_READY if any(copy in self._copies for copy in self.events[event][1]) else 0


def show_to_torch(torch):
    """Makes loaders start their pin-memory thread. Stock pinning becomes a plain copy."""
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None
    torch.Tensor.pin_memory = lambda tensor, *_: tensor.clone()
