"""A loader's worker: its meter, the time that it spends sending, and why it grows."""

import sys
import time
from multiprocessing import util
from typing import Any

from ebbtide._measure import loops, suspects
from ebbtide._native import Meter
from ebbtide._process import forks

_meter: Meter | None = None
_datasets: list[object] = []
# That of the process which is a worker.
_lineage: int | None = None


def is_inside() -> bool:
    """Whether this process is a loader's worker, whose own loaders are a part of its work."""
    return _lineage == forks.lineage


def enter(datasets: list[object]) -> Meter | None:
    """Called when a worker has started, and is about to load."""
    global _meter, _lineage
    if not is_inside():
        _meter, _lineage = Meter.for_worker(loops.has_forked_from_a_loop()), forks.lineage
        _datasets[:] = datasets
        if _meter is not None:
            util.Finalize(None, _leave, (_meter,), exitpriority=0)
            _time_sending(_meter)
    return _meter


def _time_sending(meter: Meter) -> None:
    """Here and not in the adapter, so that no other process's messages pay for it."""
    queues: Any = sys.modules.get("multiprocessing.queues")
    pickler = getattr(queues, "_ForkingPickler", None)
    if not isinstance(pickler, type) or "stands_for" not in vars(pickler):
        return
    stock, clock = queues._ForkingPickler.dumps, time.monotonic_ns

    def dumps(*args: Any, **kwargs: Any) -> Any:
        began_at = clock()
        message = stock(*args, **kwargs)
        meter.end_send(began_at)
        return message

    queues._ForkingPickler = type(pickler.__name__, (pickler,), {"dumps": staticmethod(dumps)})


def _leave(meter: Meter) -> None:
    if meter.close():
        explain_growth(meter)
    _datasets.clear()


def explain_growth(meter: Meter) -> None:
    if is_inside() and (suspect := suspects.heaviest(_datasets)):
        meter.note_suspect(*suspect)
