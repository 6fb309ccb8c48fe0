"""Keeps a generator's tokens for a moment after it has yielded them.

Ray reports a yielded value to the caller in the background. If the token's owner asks the caller
about it first, the caller knows of no such value, and Ray takes the token for out of scope.
"""

import inspect
import queue
import threading
import time
import traceback

import ray

HOLD_SECONDS = 2.0

_held: queue.SimpleQueue[tuple[float, object]] = queue.SimpleQueue()
_is_started = threading.Lock()


def _is_in_generator() -> bool:
    kinds = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
    codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return any(code.co_flags & kinds and code.co_name != "<genexpr>" for code in codes)


def hold_if_yielding(token: object) -> None:
    if ray._private.worker.global_worker.mode == ray.WORKER_MODE and _is_in_generator():
        _held.put((time.monotonic() + HOLD_SECONDS, token))
        if _is_started.acquire(blocking=False):
            threading.Thread(target=_release, name="ebbtide-handover", daemon=True).start()


def _release() -> None:
    while True:
        deadline, token = _held.get()
        time.sleep(max(0.0, deadline - time.monotonic()))
        del token
