"""Lets a worker exit when its trainer has died, and its last batch is stuck in the pipe.

A process waits at exit until its queues are flushed. torch's own messages always fit in the pipe,
but a batch that found no room in the store does not, and the worker itself holds the other end.
"""

import functools
import os
import sys
from multiprocessing import util
from typing import Any

from ebbtide.adapters._patching import find


def patch() -> None:
    watchdog = find("torch.utils.data._utils.worker", "ManagerWatchdog").ManagerWatchdog
    stock = watchdog.__init__

    @functools.wraps(stock)
    def __init__(self: Any) -> None:
        stock(self)
        # The worker's loop makes one of these, in torchdata too.
        if queue := sys._getframe(1).f_locals.get("data_queue"):
            util.Finalize(None, _give_up_if_orphaned, (queue, os.getppid()), exitpriority=0)

    watchdog.__init__ = __init__


def _give_up_if_orphaned(queue: Any, parent_pid: int) -> None:
    if os.getppid() != parent_pid:
        queue.cancel_join_thread()
