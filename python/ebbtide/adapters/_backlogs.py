"""Keeps a pool's results from piling up much faster than they would without the store.

`imap`, an executor's `map` and joblib's generators take in results whether or not the program keeps
up, and only the pipe's speed bounds what gathers. So while the program is behind, each result is
held up for about as long as a pipe would take. That wait is bounded, since the program may need a
later result first.
"""

import functools
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ebbtide._codec.packer import LARGE_BYTES
from ebbtide._native import take_received_bytes

# The program is behind once this much is ready for it, in at least so many results.
_READY_BYTES = 16 << 20
_READY_RESULTS = 2
# With pickling at both ends.
_PIPE_BYTES_PER_SECOND = 400 << 20
_NAP_SECONDS = 0.001


def pause(nbytes: int, has_ready: Callable[[int], bool]) -> None:
    count = max(_READY_RESULTS, _READY_BYTES // nbytes)
    until = time.monotonic() + nbytes / _PIPE_BYTES_PER_SECOND
    while has_ready(count) and (left := until - time.monotonic()) > 0:
        time.sleep(min(left, _NAP_SECONDS))


def pace_iterator(kind: Any) -> None:
    stock = kind._set

    @functools.wraps(stock)
    def _set(self: Any, *args: Any) -> None:
        stock(self, *args)
        if (nbytes := take_received_bytes()) >= LARGE_BYTES:
            pause(nbytes, lambda count: len(self._items) >= count)

    kind._set = _set


class _Mapped:
    """The futures of one `map`, which drops each as it yields its result."""

    def __init__(self) -> None:
        self.futures: deque[weakref.ref[Any]] = deque()

    def on_done(self, future: Any) -> None:
        self._forget_yielded()
        if (nbytes := take_received_bytes()) >= LARGE_BYTES and not future.cancelled():
            pause(nbytes, self._has_ready)

    def _forget_yielded(self) -> None:
        try:
            while self.futures[0]() is None:
                self.futures.popleft()
        except IndexError:
            pass

    def _has_ready(self, count: int) -> bool:
        self._forget_yielded()
        try:
            ends = self.futures[0](), self.futures[count - 1]()
        except IndexError:
            return False
        return all(future is not None and future.done() for future in ends)


def pace_executor(module: Any) -> None:
    stock, run_chunk = module.ProcessPoolExecutor.submit, module._process_chunk
    # By the function that each call of `map` makes for itself.
    maps: weakref.WeakKeyDictionary[Any, _Mapped] = weakref.WeakKeyDictionary()

    @functools.wraps(stock)
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        future = stock(self, fn, *args, **kwargs)
        if type(fn) is functools.partial and fn.func is run_chunk:
            mapped = maps.get(fn) or maps.setdefault(fn, _Mapped())
            mapped.futures.append(weakref.ref(future))
            future.add_done_callback(mapped.on_done)
        return future

    module.ProcessPoolExecutor.submit = submit
