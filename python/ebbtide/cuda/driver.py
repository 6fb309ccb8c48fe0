"""The CUDA driver that the program has loaded. Nothing here loads it or creates a context."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p, pointer
from typing import Any, TypeAlias

_PORTABLE, _READ_ONLY = 0x1, 0x8
_DISABLE_TIMING = 0x2
_TAKES_READ_ONLY = 113
_LEGACY_STREAM = 0x1
_RELAXED = 2
_NOT_READY, _CAPTURE_UNSUPPORTED, _CAPTURE_IMPLICIT = 600, 900, 906

_ARGUMENTS: dict[str, list[Any]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxGetState": [c_int, POINTER(c_uint), POINTER(c_int)],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventQuery": [c_void_p],
    "cuCtxRecordEvent": [c_void_p, c_void_p],
}

# Contexts, each with an event that follows all the work that it had been given.
Fence: TypeAlias = list[tuple[int, int]]


class DriverError(Exception):
    """A call has failed, and may succeed later."""


class DriverTooOld(DriverError):
    pass


class CaptureInvalidated(DriverError):
    """Our event has met a capture of a graph, which is now lost."""


def loaded_library() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


class Driver:
    """For one thread at a time."""

    def __init__(self, library: Any, device_count: int) -> None:
        self._functions = {}
        for name, arguments in _ARGUMENTS.items():
            if not hasattr(library, name):
                raise DriverTooOld(
                    f"the driver lacks {name}, and needs to be for CUDA 12.5 or later"
                )
            self._functions[name] = getattr(library, name)
            self._functions[name].argtypes = arguments
        self._unused_devices = [self._get(c_int, "cuDeviceGet", n) for n in range(device_count)]
        # A registration is for all devices, also those that the program has yet to use.
        self.takes_read_only = all(
            self._get(c_int, "cuDeviceGetAttribute", _TAKES_READ_ONLY, device)
            for device in self._unused_devices
        )
        # The primary contexts in use.
        self._contexts: list[int] = []

    @classmethod
    def find(cls) -> Driver | None:
        """`None` until the program has begun to use a GPU."""
        library, count = loaded_library(), c_int()
        if library is None or library.cuDeviceGetCount(pointer(count)) != 0:
            return None
        driver = cls(library, count.value)
        driver._find_contexts()
        return driver if driver._contexts else None

    def register(self, address: int, nbytes: int, is_writable: bool) -> None:
        flags = _PORTABLE if is_writable else _PORTABLE | _READ_ONLY
        with self._current():
            self._call("cuMemHostRegister_v2", address, nbytes, flags)

    def unregister(self, address: int) -> None:
        with self._current():
            self._call("cuMemHostUnregister", address)

    def fence(self) -> Fence | None:
        """Follows all that has been queued so far, on every stream of every device in use.

        `None` while a blocking stream is being captured. The driver tells of no other capture.
        """
        self._find_contexts()
        if any(map(self._is_capturing, self._contexts)):
            return None
        fence: Fence = []
        try:
            for context in self._contexts:
                with self._current(context):
                    fence.append((context, self._get(c_void_p, "cuEventCreate", _DISABLE_TIMING)))
                    self._call("cuCtxRecordEvent", *fence[-1])
        except DriverError:
            self.discard(fence)
            raise
        return fence

    def has_passed(self, fence: Fence) -> bool:
        """Never waits. The events that have passed are taken out of `fence`."""
        while fence:
            context, event = fence[-1]
            with self._current(context):
                if self._call("cuEventQuery", event, allowed=_NOT_READY) == _NOT_READY:
                    return False
            self.discard([fence.pop()])
        return True

    def discard(self, fence: Fence) -> None:
        for context, event in fence:
            with contextlib.suppress(DriverError), self._current(context):
                self._call("cuEventDestroy_v2", event)

    def _is_capturing(self, context: int) -> bool:
        with self._current(context):
            arguments = _LEGACY_STREAM, pointer(c_int())
            return self._call("cuStreamIsCapturing", *arguments, allowed=_CAPTURE_IMPLICIT) != 0

    @contextlib.contextmanager
    def _current(self, context: int | None = None) -> Iterator[None]:
        """Makes a context this thread's: by default the first, which has the registrations."""
        self._call("cuCtxPushCurrent_v2", context or self._contexts[0])
        # In any other mode, a registration or a query spoils a capture on another thread.
        mode = pointer(c_int(_RELAXED))
        try:
            self._call("cuThreadExchangeStreamCaptureMode", mode)
            # The ways back are unchecked, so that an error means that the call inside has failed.
            try:
                yield
            finally:
                self._functions["cuThreadExchangeStreamCaptureMode"](mode)
        finally:
            self._functions["cuCtxPopCurrent_v2"](pointer(c_void_p()))

    def _find_contexts(self) -> None:
        for device in list(self._unused_devices):
            is_active = c_int()
            self._call("cuDevicePrimaryCtxGetState", device, pointer(c_uint()), pointer(is_active))
            if is_active.value:
                self._contexts.append(self._get(c_void_p, "cuDevicePrimaryCtxRetain", device))
                self._unused_devices.remove(device)

    def _get(self, kind: Any, name: str, *arguments: Any) -> int:
        result = kind()
        self._call(name, pointer(result), *arguments)
        return int(result.value)

    def _call(self, name: str, *arguments: Any, allowed: int = 0) -> int:
        status: int = self._functions[name](*arguments)
        if status not in (0, allowed):
            text = c_char_p()
            self._functions["cuGetErrorName"](status, pointer(text))
            kind = CaptureInvalidated if status == _CAPTURE_UNSUPPORTED else DriverError
            raise kind(f"{name} gave {text.value.decode() if text.value else status}")
        return status
