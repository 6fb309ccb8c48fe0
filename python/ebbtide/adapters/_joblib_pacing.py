"""Keeps as little under way in joblib as its pipes would.

joblib doubles its batches of tasks until one takes 0.2 s, so a quicker transport would multiply
what it holds. Each batch is therefore charged the time that the store saved during its life.
"""

import functools
from typing import Any

from ebbtide._codec.packer import LARGE_BYTES
from ebbtide._native import take_received_bytes
from ebbtide.adapters import _backlogs
from ebbtide.adapters._patching import HooksMoved, find

# The slow end of what loky's pipes do, since smaller batches cost little at such sizes.
_PIPE_BYTES_PER_SECOND = 200 << 20

_moved_bytes = 0


def note_moved(nbytes: int) -> None:
    global _moved_bytes
    _moved_bytes += nbytes


def _has_ready(parallel: Any, count: int) -> bool:
    try:
        return bool(parallel._jobs[0].status == parallel._jobs[count - 1].status == "Done")
    except IndexError:
        return False


def patch() -> None:
    module = find("joblib.parallel", "BatchCompletionCallBack.__init__.__code__")
    batch_type = module.BatchCompletionCallBack
    stock_init, stock_call = batch_type.__init__, batch_type.__call__
    # An error in that callback would hang the job.
    if not {"dispatch_timestamp", "parallel"} <= set(stock_init.__code__.co_names):
        raise HooksMoved("joblib.parallel: its batches are timed in another way")

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        self._ebbtide_moved_before = _moved_bytes

    @functools.wraps(stock_call)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> None:
        note_moved(nbytes := take_received_bytes())
        moved_bytes = _moved_bytes - self._ebbtide_moved_before
        self.dispatch_timestamp -= moved_bytes / _PIPE_BYTES_PER_SECOND
        stock_call(self, *args, **kwargs)
        if nbytes >= LARGE_BYTES and self.parallel.return_generator:
            _backlogs.pause(nbytes, functools.partial(_has_ready, self.parallel))

    batch_type.__init__, batch_type.__call__ = __init__, __call__
