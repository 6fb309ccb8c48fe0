"""Puts meters on torch's and torchdata's loaders, and on their workers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ebbtide._measure import loops, workers
from ebbtide._native import Meter, TimedIndices
from ebbtide.adapters._patching import find

_LOADER = "torch.utils.data.dataloader"
_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"


def patch_torch() -> None:
    module = find(
        _LOADER,
        "_BaseDataLoaderIter.__next__",
        "_MultiProcessingDataLoaderIter._shutdown_workers",
        "_DatasetKind.create_fetcher",
    )
    fetch = find("torch.utils.data._utils.fetch", "_MapDatasetFetcher", "_IterableDatasetFetcher")
    _time_starts_of(module.DataLoader, functools.partial(_settings, "torch"))
    loops.time_waits_in(module._BaseDataLoaderIter)
    _time_abandoning(module._MultiProcessingDataLoaderIter)
    _meter_workers(module._DatasetKind)
    _time_fetches(fetch._MapDatasetFetcher, has_indices=True)
    _time_fetches(fetch._IterableDatasetFetcher, has_indices=False)


def patch_torchdata() -> None:
    module = find(_STATEFUL, "_StatefulMultiProcessingDataLoaderIter._shutdown_workers")
    find(_LOADER, f"_BaseDataLoaderIter.{loops.METER}")
    _time_starts_of(module.StatefulDataLoader, functools.partial(_settings, "torchdata"))
    _time_abandoning(module._StatefulMultiProcessingDataLoaderIter)


def patch_nodes() -> None:
    """Only the wait, since a graph of nodes has no one place where it loads."""
    module = find("torchdata.nodes.loader", "Loader.__iter__", "LoaderIterator.__next__")

    def settings(loader: Any) -> loops.Settings:
        return loops.Settings("torchdata.nodes", type(loader.root).__name__, 0, 0, True, _rank())

    _time_starts_of(module.Loader, settings)
    loops.time_waits_in(module.LoaderIterator)


def _rank() -> int:
    distributed = sys.modules["torch"].distributed
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_rank()) if is_distributed else loops.rank_in_environment()


def _is_subset(dataset: object) -> bool:
    return type(dataset) is sys.modules["torch"].utils.data.Subset


def _is_cached(dataset: object) -> bool:
    return hasattr(type(dataset), "_ebbtide_source")


def _unwrap(dataset: Any) -> tuple[Any, list[Any]]:
    """The data set inside subsets and caches, and the subsets' indices from the outside in."""
    tables = []
    while (is_subset := _is_subset(dataset)) or _is_cached(dataset):
        tables += [dataset.indices] if is_subset else []
        dataset = dataset.dataset if is_subset else dataset._ebbtide_source
    return dataset, tables


def _renumber(dataset: Any, index: Any) -> Any:
    return functools.reduce(lambda at, table: table[at], _unwrap(dataset)[1], index)


def _settings(framework: str, loader: Any) -> loops.Settings:
    return loops.Settings(
        framework,
        type(_unwrap(loader.dataset)[0]).__name__,
        int(loader.num_workers),
        int(loader.num_workers * (loader.prefetch_factor or 0)),
        bool(loader.persistent_workers),
        _rank(),
    )


def _time_starts_of(loader_type: Any, settings: Callable[[Any], loops.Settings]) -> None:
    stock = loader_type.__iter__

    @functools.wraps(stock)
    def __iter__(self: Any) -> Any:
        meter = None if workers.is_inside() else loops.meter_for(self, settings(self))
        if meter is None:
            return stock(self)
        meter.begin_pass()
        try:
            iterator = stock(self)
            if hasattr(type(iterator), loops.METER) and iterator._ebbtide_meter is None:
                _adopt(iterator, meter)
        finally:
            meter.got_iterator()
        return iterator

    loader_type.__iter__ = __iter__


def _adopt(iterator: Any, meter: Meter) -> None:
    iterator._ebbtide_meter = meter
    meter.claim([worker.pid for worker in getattr(iterator, "_workers", ()) if worker.pid])
    if fetcher := getattr(iterator, "_dataset_fetcher", None):
        _meter_fetcher(fetcher, meter)


def _time_abandoning(iterator_type: Any) -> None:
    """After a `break`, the program waits for the workers to finish their batches."""
    stock = iterator_type._shutdown_workers

    @functools.wraps(stock)
    def _shutdown_workers(self: Any) -> None:
        # Not twice, since by then the meter may be timing a later pass.
        meter = None if getattr(self, "_shutdown", True) else self._ebbtide_meter
        is_timed = meter and meter.begin_abandoning()
        try:
            stock(self)
        finally:
            if meter and is_timed:
                meter.got_nothing()

    iterator_type._shutdown_workers = _shutdown_workers


def _meter_workers(kinds: Any) -> None:
    stock = kinds.create_fetcher

    @functools.wraps(stock)
    def create_fetcher(*args: Any, **kwargs: Any) -> Any:
        fetcher = stock(*args, **kwargs)
        dataset, worker = fetcher.dataset, sys.modules["torch"].utils.data.get_worker_info()
        if worker and worker.dataset is dataset and (meter := workers.enter([dataset])):
            _meter_fetcher(fetcher, meter)
        return fetcher

    kinds.create_fetcher = staticmethod(create_fetcher)


def _meter_fetcher(fetcher: Any, meter: Meter) -> None:
    stock = fetcher.collate_fn

    def collate(samples: Any) -> Any:
        meter.begin_collate()
        return stock(samples)

    fetcher.collate_fn, fetcher._ebbtide_meter = collate, meter
    fetcher._ebbtide_renumber = functools.partial(_renumber, fetcher.dataset)
    fetcher._ebbtide_is_one_by_one = fetcher.auto_collation and _loads_one_by_one(fetcher.dataset)


def _loads_one_by_one(dataset: object) -> bool:
    """Whether only torch's own code sees a batch's indices, and takes each as it needs it."""
    if _is_subset(dataset):
        dataset = vars(dataset).get("dataset")
    if _is_cached(dataset):
        return True
    names = ("__getitems__", "__getattr__")
    is_batched = any(hasattr(type(dataset), name) for name in names)
    return not (is_batched or "__getitems__" in getattr(dataset, "__dict__", ()))


def _time_fetches(fetcher_type: Any, has_indices: bool) -> None:
    stock = fetcher_type.fetch

    @functools.wraps(stock)
    def fetch(self: Any, possibly_batched_index: Any) -> Any:
        meter, indices = self._ebbtide_meter, possibly_batched_index
        if meter is None:
            return stock(self, indices)
        is_list = type(indices) is list
        samples, whole = len(indices) if is_list else 1, indices if has_indices else None
        are_slow = meter.begin_load()
        if are_slow and has_indices and is_list and self._ebbtide_is_one_by_one:
            indices, whole = TimedIndices(meter, indices, self._ebbtide_renumber), None
        batch = stock(self, indices)
        if meter.end_load(samples, whole, self._ebbtide_renumber):
            workers.explain_growth(meter)
        return batch

    setattr(fetcher_type, loops.METER, None)
    fetcher_type.fetch = fetch
