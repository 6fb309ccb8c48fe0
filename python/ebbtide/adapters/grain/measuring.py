"""Puts meters on the iterators that a program takes from Grain, and on their workers.

A pipeline is a chain of iterators with no base class in which to time it, so the outermost is
found by who asks for it.
"""

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ebbtide._measure import loops, workers
from ebbtide._native import Meter, end_sample
from ebbtide.adapters._patching import find

_DATASET = "grain._src.python.dataset"
_PROCESSES = f"{_DATASET}.transformations.process_prefetch"
_THREADS = f"{_DATASET}.transformations.prefetch"
_SOURCE = f"{_DATASET}.transformations.source"
_BATCHER = f"{_DATASET}.transformations.batch"
_SHARED = "grain._src.python.ipc.shared_memory_array"
_RECEIVER = "ProcessPrefetchDatasetIterator"
_WORKER_MAIN = "_put_dataset_elements_in_buffer"
# An interleave may have a dataset for each of a million files.
_MOST_STAGES = 4096

# By the id of a stage, for as long as that lasts: what a worker is to run, and sized sources.
_senders: dict[int, Meter] = {}
_sources: dict[int, tuple[Meter, int]] = {}
# In nanoseconds, since a worker's last batch.
_collations: list[int] = []


def patch() -> None:
    grain = find("grain", "IterDataset", "MapDataset", "DataLoader")
    processes = find(_PROCESSES, _WORKER_MAIN)
    # Private before Grain 0.2.17.
    receiver = _RECEIVER if hasattr(processes, _RECEIVER) else f"_{_RECEIVER}"
    find(_PROCESSES, f"{receiver}.start_prefetch")
    threads, source = find(_THREADS, "_getitem"), find(_SOURCE, "SourceMapDataset")
    batcher = find(_BATCHER, "make_batch")
    find(_SHARED, "copy_to_shm")
    for kind in {grain.DataLoader, grain.MapDataset, *_descendants(grain.IterDataset)}:
        # A program's own classes may be pickled by value, with whatever we put in them.
        if _is_grains(kind) and "__iter__" in vars(kind):
            _meter_iterators_of(kind)
    _claim_workers(getattr(processes, receiver))
    _time_samples(source.SourceMapDataset, threads)
    _time_collating(batcher)


def _descendants(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _is_grains(kind: type) -> bool:
    return kind.__module__.startswith("grain.")


def _stages(dataset: Any) -> list[Any]:
    stages = [dataset]
    for stage in stages:
        variables: dict[str, Any] = getattr(stage, "__dict__", {})
        for name in ("_parents", "_datasets"):
            if type(inner := variables.get(name, ())) in (list, tuple):
                stages.extend(inner[: _MOST_STAGES - len(stages)])
        # That of a `DataLoader`.
        if stage is dataset and "_dataset" in variables:
            stages.append(variables["_dataset"])
    return stages


def _of_type(stages: list[Any], name: str) -> list[Any]:
    return [stage for stage in stages if type(stage).__name__ == name]


def _remember(table: dict[int, Any], stage: object, entry: object) -> None:
    if id(stage) not in table:
        weakref.finalize(stage, table.pop, id(stage), None).atexit = False
    table[id(stage)] = entry


def _watch_sources(sources: list[Any], meter: Meter) -> None:
    for source in sources:
        # Grain deals with a source that has no length.
        with contextlib.suppress(Exception):
            _remember(_sources, source, (meter, len(source) or 1))


def _is_called_by_grain(frame: FrameType | None) -> bool:
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(("grain.", __name__)):
            return True
        frame = frame.f_back
    return False


def _meter_iterators_of(kind: Any) -> None:
    stock = kind.__iter__

    @functools.wraps(stock)
    def __iter__(self: Any) -> Any:
        caller = sys._getframe().f_back
        if caller and caller.f_code.co_name == _WORKER_MAIN:
            return _start_worker(self, stock)
        # Grain puts this around a program's own class, from a frame of its own.
        if caller and kind.__name__ == "_OutputIterDataset":
            caller = caller.f_back
        if workers.is_inside() or _is_called_by_grain(caller):
            return stock(self)
        return _start_pass(self, stock)

    kind.__iter__ = __iter__


def _start_pass(dataset: Any, stock: Callable[[Any], Any]) -> Any:
    stages = _stages(dataset)
    sources = _of_type(stages, "SourceMapDataset")
    senders = _of_type(stages, "ProcessPrefetchIterDataset")
    name = type(getattr(sources[0], "_source", None) if sources else stages[-1]).__name__
    # Each worker has a buffer on either side of its queue, and a batch in hand on either side.
    prefetch = sum(2 * getattr(sender, "_buffer_size", 1) + 2 for sender in senders)
    rank = loops.rank_in_environment()
    meter = loops.meter_for(
        dataset, loops.Settings("grain", name, len(senders), prefetch, False, rank)
    )
    if meter is None:
        return stock(dataset)
    for sender in senders:
        _remember(_senders, sender._parent, meter)
    _watch_sources([] if senders else sources, meter)
    meter.begin_pass()
    try:
        iterator = stock(dataset)
    finally:
        meter.got_iterator()
    if _is_grains(kind := type(iterator)):
        if not hasattr(kind.__next__, loops.METER):
            loops.time_waits_in(kind)
            setattr(kind.__next__, loops.METER, True)
        setattr(iterator, loops.METER, meter)
    return iterator


def _claim_workers(iterator_type: Any) -> None:
    stock = iterator_type.start_prefetch

    @functools.wraps(stock)
    def start_prefetch(self: Any) -> None:
        was_running = getattr(self, "_prefetch_process", True)
        stock(self)
        if not was_running and (meter := _senders.get(id(getattr(self, "_iter_parent", None)))):
            meter.claim([process.pid for process in [self._prefetch_process] if process])

    iterator_type.start_prefetch = start_prefetch


def _time_samples(source_type: Any, threads: Any) -> None:
    """A sample lasts from when the source is asked for it, until its thread does something else."""
    stock_read, stock_task = source_type.__getitem__, threads._getitem

    @functools.wraps(stock_read)
    def __getitem__(self: Any, index: Any) -> Any:
        if type(index) is int and (known := _sources.get(id(self))):
            known[0].begin_sample(index % known[1])
        return stock_read(self, index)

    @functools.wraps(stock_task)
    def _getitem(*args: Any) -> Any:
        try:
            return stock_task(*args)
        finally:
            end_sample()

    source_type.__getitem__, threads._getitem = __getitem__, _getitem


def _time_collating(batcher: Any) -> None:
    stock = batcher.make_batch

    @functools.wraps(stock)
    def make_batch(*args: Any, **kwargs: Any) -> Any:
        end_sample()
        if not workers.is_inside():
            return stock(*args, **kwargs)
        # By the processor's clock, since 16 reader threads may be taking turns.
        began_at = time.thread_time_ns()
        batch = stock(*args, **kwargs)
        _collations.append(time.thread_time_ns() - began_at)
        return batch

    batcher.make_batch = make_batch


def _start_worker(dataset: Any, stock: Callable[[Any], Any]) -> Any:
    iterator, sources = stock(dataset), _of_type(_stages(dataset), "SourceMapDataset")
    meter = workers.enter([getattr(source, "_source", None) for source in sources])
    if meter is None:
        return iterator
    _watch_sources(sources, meter)
    shared: Any = sys.modules[_SHARED]
    stock_copy = shared.copy_to_shm

    # The last thing that a worker does to a batch, before it waits for room in its queue.
    @functools.wraps(stock_copy)
    def copy_to_shm(*args: Any, **kwargs: Any) -> Any:
        meter.begin_collate()
        batch = stock_copy(*args, **kwargs)
        if meter.end_load(1):
            workers.explain_growth(meter)
        while _collations:
            meter.move_to_collating(_collations.pop())
        return batch

    shared.copy_to_shm = copy_to_shm
    return _WorkersIterator(iterator, meter)


class _WorkersIterator:
    """The pipeline's iterator, as the worker's main function sees it."""

    def __init__(self, iterator: Any, meter: Meter) -> None:
        self._ebbtide_iterator, self._ebbtide_meter = iterator, meter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ebbtide_iterator, name)

    def __next__(self) -> Any:
        self._ebbtide_meter.begin_load()
        return next(self._ebbtide_iterator)
