"""Registers blocks with the driver, and keeps the two rules that make that safe.

1. A block is pinned in the store before it is registered, and until it has been unregistered.
2. An object is held until all that the GPU had been given when its view was dropped has ended.

Whatever fails, a pin or a hold is kept rather than given up too soon, and the call is tried again.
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
from ebbtide._transport.backoff import Backoff
from ebbtide.cuda import captures
from ebbtide.cuda.driver import CaptureInvalidated, Driver, DriverError, DriverTooOld, Fence
from ebbtide.cuda.patience import Patience

LIMIT_VARIABLE = "EBBTIDE_PIN_LIMIT"
DEFAULT_LIMIT = "4GiB"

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
        self._patience = Patience()
        # One for each kind of call, so that those that fail do not hold up those that work.
        self._registering, self._fencing, self._unregistering = Backoff(), Backoff(), Backoff()
        # No more views are shown, but those that are out are seen to their end.
        self._has_given_up = False
        self._is_tending = False
        self._is_stopped = False

    def show(self, buffer: Buffer, *, copy: bool = False) -> Buffer | None:
        """A buffer's bytes in pinned memory: in place, or as a writable copy. `None` if not."""
        source = Pinnable.of(buffer)
        if source is None:
            return None
        try:
            with captures.lock:
                driver = self._usable_driver()
            if driver is None:
                return None
            if copy or not (source.is_writable or driver.takes_read_only):
                source = source.copy()
            with captures.lock:
                is_usable = self._usable_driver() is not None
                return self._lease(driver, source) if is_usable and source is not None else None
        except DriverError as error:
            with captures.lock:
                self._note(error, self._registering)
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

    def _usable_driver(self) -> Driver | None:
        if self._is_stopped or self._has_given_up or captures.under_way:
            return None
        # Holds would pile up while there are no fences.
        if not self._fencing.begin():
            return None
        if self._driver is None and self._registering.begin():
            self._driver = Driver.find()
        if self._driver is not None and captures.may_be_hidden():
            _warn("that would invalidate the CUDA graphs that JAX captures")
            return None
        return self._driver

    def _note(self, error: DriverError, backoff: Backoff) -> None:
        backoff.begin()
        backoff.fail()
        self._has_given_up |= isinstance(error, DriverTooOld | CaptureInvalidated)
        _warn(str(error))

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
        self._patience.note_use(time.monotonic())
        return view

    def _register(self, driver: Driver, source: Pinnable) -> _Registration | None:
        if not self._registering.begin():
            return None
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
        self._registering.succeed()
        self._patience.note_registration(time.monotonic())
        self._pinned_bytes += pin.nbytes
        self._registrations[source.key] = _Registration(pin)
        return self._registrations[source.key]

    def _tend(self, driver: Driver) -> None:
        """The thread, which runs while anything is registered."""
        while self._take_turn(driver):
            pass

    def _take_turn(self, driver: Driver) -> bool:
        dropped = []
        with contextlib.suppress(queue.Empty):
            seconds = _FENCE_POLL_SECONDS if self._fenced else _RECALL_POLL_SECONDS
            dropped.append(self._dropped.get(timeout=seconds))
            while True:
                dropped.append(self._dropped.get_nowait())
        with captures.lock:
            if self._is_stopped:
                return False
            self._unfenced += [self._leases.pop(view) for view in dropped]
            if captures.under_way:
                return True
            for step, backoff in [
                (self._end_leases, self._fencing),
                (self._unregister_unused, self._unregistering),
            ]:
                try:
                    if backoff.begin():
                        step(driver)
                except DriverError as error:
                    self._note(error, backoff)
            self._is_tending = bool(self._registrations)
            return self._is_tending

    def _end_leases(self, driver: Driver) -> None:
        can_fence = self._unfenced and not captures.may_be_hidden()
        if can_fence and (fence := driver.fence()) is not None:
            self._fenced.append((fence, self._unfenced))
            self._unfenced = []
        try:
            while self._fenced and driver.has_passed(self._fenced[0][0]):
                self._fencing.succeed()
                for _, registration in self._fenced.popleft()[1]:
                    registration.users -= 1
                    registration.used_at = time.monotonic()
                    self._patience.note_use(registration.used_at)
        except DriverError:
            # These events may never say. A later one follows the same work.
            while self._fenced:
                fence, leases = self._fenced.pop()
                self._unfenced += leases
                driver.discard(fence)
            raise

    def _unregister_unused(self, driver: Driver) -> None:
        now = time.monotonic()
        for key, registration in list(self._registrations.items()):
            has_expired = self._patience.has_run_out(registration.used_at, now)
            if not registration.users and (has_expired or registration.pin.is_recalled):
                # To the back first, so that a block that the driver refuses holds up no other.
                self._registrations[key] = self._registrations.pop(key)
                driver.unregister(registration.pin.address)
                self._unregistering.succeed()
                if has_expired:
                    self._patience.note_expiry(registration.used_at)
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
