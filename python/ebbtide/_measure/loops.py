"""The program's side: which meter a loader has, and the time that is spent waiting for it."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ebbtide._native import Meter
from ebbtide._process import forks, origin

# The attribute of an iterator that has its loader's meter.
METER = "_ebbtide_meter"
_MOST_METERS = 256


class Settings(NamedTuple):
    framework: str
    dataset: str
    workers: int
    # How many batches may be ready or under way.
    prefetch: int
    is_persistent: bool
    rank: int


class _Place:
    """A meter, and the loader that last used it."""

    def __init__(self, meter: Meter | None, settings: Settings, site: str) -> None:
        self.meter, self.settings, self.site = meter, settings, site
        self.loader: Callable[[], object] = lambda: None


_places: list[_Place] = []
_lineage = 0


def has_forked_from_a_loop() -> bool:
    return bool(_places) and _lineage != forks.lineage


def rank_in_environment() -> int:
    """As `torchrun`, Slurm and MPI give it."""
    values = map(os.environ.get, ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"))
    return next((int(v) for v in values if v and v.isdecimal() and len(v) < 10), 0)


def meter_for(loader: object, settings: Settings) -> Meter | None:
    """A loader that is built anew for each epoch takes over the meter of the last."""
    global _lineage
    if _lineage != forks.lineage:
        _places.clear()
        _lineage = forks.lineage
    for place in _places:
        if place.loader() is loader and place.settings == settings:
            return place.meter
    site = os.path.basename(origin.caller().rpartition(" in ")[0])
    alike = [p for p in _places if p.site == site and p.settings.dataset == settings.dataset]
    free = [p for p in alike if p.settings == settings and p.loader() is None]
    if len(_places) >= _MOST_METERS:
        free = free or alike
        if not free:
            return None
    place = free[0] if free else _open_place(settings, site, len(alike))
    place.loader = weakref.ref(loader)
    return place.meter


def _open_place(settings: Settings, site: str, namesakes: int) -> _Place:
    name = f"{settings.dataset[:100]} at {site[-100:]}"
    if namesakes:
        name += f" #{namesakes + 1}"
    counts = (min(max(n, 0), 1 << 30) for n in (settings.rank, settings.workers, settings.prefetch))
    rank, workers, prefetch = counts
    meter = Meter.for_loader(
        len(_places), name, settings.framework, rank, workers, prefetch, settings.is_persistent
    )
    _places.append(place := _Place(meter, settings, site))
    return place


def time_waits_in(iterator_type: Any) -> None:
    """For those of its instances that are given a `METER`."""
    stock = iterator_type.__next__

    @functools.wraps(stock)
    def __next__(self: Any) -> Any:
        meter = self._ebbtide_meter
        if meter is None:
            return stock(self)
        meter.begin_wait()
        try:
            batch = stock(self)
        except BaseException:
            meter.got_nothing()
            raise
        meter.got_batch()
        return batch

    setattr(iterator_type, METER, None)
    iterator_type.__next__ = __next__
