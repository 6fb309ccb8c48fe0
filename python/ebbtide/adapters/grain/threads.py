"""What Grain's reader threads cost in time and memory, once its batches are cheap to send."""

import functools
import weakref
from typing import Any

from ebbtide import _native
from ebbtide._process import roles
from ebbtide._process.notices import note_partial


def patch(prefetch: Any) -> None:
    if hasattr(prefetch, "PrefetchDatasetIterator"):
        _share_one_heap(prefetch.PrefetchDatasetIterator)
        _count_ready_samples_once(prefetch)
    else:
        note_partial("grain", "its reader threads keep a heap each")


def _share_one_heap(iterator: Any) -> None:
    stock_init = iterator.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if roles.is_loaders_worker():
            _native.share_one_arena()
        stock_init(self, *args, **kwargs)

    iterator.__init__ = __init__


def _count_ready_samples_once(prefetch: Any) -> None:
    """For a metric, Grain asks all 500 prefetched samples whether they are ready, for each sample.

    That can take most of a worker's time. This records the same figure, going on from where the
    last count ended.
    """
    iterator = prefetch.PrefetchDatasetIterator
    stock = getattr(getattr(iterator, "_measure_prefetch_depth", None), "__code__", None)
    if stock is None:
        return
    if stock.co_names != ("_buffer", "done", "_prefetch_ready_elements", "Record"):
        note_partial("grain", "its count of prefetched samples may slow the workers")
        return

    def _measure_prefetch_depth(self: Any) -> None:
        buffer = self._buffer
        count, last_ready = getattr(self, "_ebbtide_ready", (0, lambda: None))
        # One has been taken since, unless the buffer was rebuilt.
        is_known = 2 <= count <= len(buffer) + 1 and buffer[count - 2] is last_ready()
        count = count - 1 if is_known else 0
        while count < len(buffer) and buffer[count].done():
            count += 1
        self._ebbtide_ready = count, count and weakref.ref(buffer[count - 1])
        prefetch._prefetch_ready_elements.Record(count)

    iterator._measure_prefetch_depth = _measure_prefetch_depth
