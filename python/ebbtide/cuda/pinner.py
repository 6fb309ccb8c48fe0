"""Registers blocks with the driver, and keeps the two rules that make that safe.

1. A block is pinned in the store before it is registered, and until it has been unregistered.
2. An object is held until all that the GPU had been given when its view was dropped has ended.

Whatever fails, a pin or a hold is kept rather than given up too soon.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import dataclasses
import os
import queue
import threading
import time
import weakref

from ebbtide import _native
from ebbtide._errors import Error, InvalidInput
from ebbtide._native import Buffer, Pin, Pinnable
from ebbtide._process import notices
from ebbtide.cuda import captures
from ebbtide.cuda.driver import Driver, DriverError, Fence

LIMIT_VARIABLE = "EBBTIDE_PIN_LIMIT"
DEFAULT_LIMIT = "4GiB"

# Unused blocks are unregistered when the program has used none for this long,
_IDLE_SECONDS = 2.0
# or each after this long. A loader's blocks take turns, so each rests for many steps.
_SURPLUS_SECONDS = 10.0
_FENCE_POLL_SECONDS = 0.001
_RECALL_POLL_SECONDS = 0.02


@dataclasses.dataclass
class _Registration:
    pin: Pin
    # Views that are alive, or that the GPU may still be reading.
    users: int = 0
    used_at: float = 0.0


# A view's hold, which outlives the view.
_Lease = tuple[Pinnable, _Registration]


class Pinner:
    """All of it is under `captures.lock`, except that dropping a view only adds to a queue."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._pinned_bytes = 0
        self._driver: Driver | None = None
        self._registrations: dict[tuple[int, int, bool], _Registration] = {}
        self._leases: dict[weakref.ref[Buffer], _Lease] = {}
        self._dropped: queue.SimpleQueue[weakref.ref[Buffer]] = queue.SimpleQueue()
        self._unfenced: list[_Lease] = []
        self._fenced: collections.deque[tuple[Fence, list[_Lease]]] = collections.deque()
        # Whether writable memory, read-only memory or both are left unpinned from now on.
        self._refused: set[bool] = set()
        self._used_at = 0.0
        self._is_tending = False
        self._is_stopped = False

    def show(self, buffer: Buffer, *, copy: bool = False) -> Buffer | None:
        """A buffer's bytes in pinned memory: in place, or as a writable copy. `None` if not."""
        source = Pinnable.of(buffer)
        if source is None:
            return None
        is_writable = copy or source.is_writable
        try:
            with captures.lock:
                if self._usable_driver(is_writable) is None:
                    return None
            source = source.copy() if copy else source
            with captures.lock:
                driver = self._usable_driver(is_writable)
                return None if driver is None or source is None else self._lease(driver, source)
        except DriverError as error:
            self._refused.add(is_writable)
            _warn(str(error))
        except Error as error:
            _warn(str(error))
        return None

    @property
    def has_driver(self) -> bool:
        return self._driver is not None

    def stop(self) -> None:
        """At the exit, after which the driver must not be called. What is held stays held."""
        self._is_stopped = True
        if captures.lock.acquire(timeout=5):
            captures.lock.release()

    def forget(self) -> None:
        """In a forked child, which has no GPU. Its views hold their objects as any others do."""
        self._is_stopped = True
        for inherited in (self._registrations, self._leases, self._unfenced, self._fenced):
            inherited.clear()

    def _usable_driver(self, is_writable: bool) -> Driver | None:
        if self._is_stopped or is_writable in self._refused or captures.under_way:
            return None
        self._driver = self._driver or Driver.find()
        return self._driver

    def _lease(self, driver: Driver, source: Pinnable) -> Buffer | None:
        if not self._is_tending:
            thread = threading.Thread(target=self._tend, args=[driver], name="ebbtide-pins")
            thread.daemon = True
            try:
                thread.start()
            except RuntimeError as error:
                raise DriverError(error) from None
            self._is_tending = True
        registration = self._registrations.get(source.key) or self._register(driver, source)
        if registration is None:
            return None
        view = registration.pin.show(source)
        registration.users += 1
        self._leases[weakref.ref(view, self._dropped.put)] = source, registration
        self._used_at = time.monotonic()
        return view

    def _register(self, driver: Driver, source: Pinnable) -> _Registration | None:
        room_bytes = self._limit_bytes - self._pinned_bytes
        pin = None
        if len(source) <= room_bytes and (pin := source.pin()) is None:
            _warn("the store has its limit of pinned blocks")
            return None
        if pin is None or pin.nbytes > room_bytes:
            if pin is not None:
                pin.release()
            _warn(f"the limit of {self._limit_bytes >> 20} MiB is reached. Raise {LIMIT_VARIABLE}.")
            return None
        try:
            driver.register(pin.address, pin.nbytes, source.is_writable)
        except DriverError:
            pin.release()
            raise
        self._pinned_bytes += pin.nbytes
        self._registrations[source.key] = _Registration(pin)
        return self._registrations[source.key]

    def _tend(self, driver: Driver) -> None:
        """The thread, which runs while anything is registered."""
        try:
            with captures.lock:
                driver.adopt_thread()
            while self._take_turn(driver):
                pass
        except DriverError as error:
            # Nothing can be known of the GPU's reads any more, so all stays as it is.
            self._is_stopped = True
            _warn(str(error))

    def _take_turn(self, driver: Driver) -> bool:
        dropped = []
        with contextlib.suppress(queue.Empty):
            pause = _FENCE_POLL_SECONDS if self._fenced else _RECALL_POLL_SECONDS
            dropped.append(self._dropped.get(timeout=pause))
            while True:
                dropped.append(self._dropped.get_nowait())
        with captures.lock:
            if self._is_stopped:
                return False
            self._unfenced += [self._leases.pop(view) for view in dropped]
            if captures.under_way:
                return True
            if self._unfenced:
                self._fenced.append((driver.fence(), self._unfenced))
                self._unfenced = []
            self._end_leases(driver)
            self._unregister_unused(driver)
            self._is_tending = bool(self._registrations)
            return self._is_tending

    def _end_leases(self, driver: Driver) -> None:
        while self._fenced and driver.has_passed(self._fenced[0][0]):
            for _, registration in self._fenced.popleft()[1]:
                registration.users -= 1
                registration.used_at = self._used_at = time.monotonic()

    def _unregister_unused(self, driver: Driver) -> None:
        now = time.monotonic()
        is_idle = now > self._used_at + _IDLE_SECONDS
        for key, registration in list(self._registrations.items()):
            is_surplus = now > registration.used_at + _SURPLUS_SECONDS
            if not registration.users and (is_idle or is_surplus or registration.pin.is_recalled):
                driver.unregister(registration.pin.address)
                del self._registrations[key]
                self._pinned_bytes -= registration.pin.nbytes
                registration.pin.release()


def _warn(reason: str) -> None:
    notices.warn_once("pinning", f"not pinning memory in place, which is slower: {reason}")


_pinner: Pinner | None = None


def of_this_process() -> Pinner:
    global _pinner
    with captures.lock:
        captures.watch()
        if _pinner is None:
            try:
                limit_bytes = _native.parse_size(os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT)
            except InvalidInput as error:
                raise InvalidInput(f"{LIMIT_VARIABLE}: {error}") from None
            _pinner = Pinner(limit_bytes)
            atexit.register(_pinner.stop)
        return _pinner


def _enter_child() -> None:
    # A child can use CUDA only if its parent never has.
    if _pinner is not None and _pinner.has_driver:
        _pinner.forget()


os.register_at_fork(after_in_child=_enter_child)
