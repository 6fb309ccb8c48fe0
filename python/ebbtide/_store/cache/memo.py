"""Getting one value: from the cache, or else from its source and into the cache."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ebbtide._errors import Error, InvalidInput
from ebbtide._native import Buffer, Cache, copy_part, format_size
from ebbtide._process import forks, notices
from ebbtide._store.cache import entries
from ebbtide._store.cache.link import Link
from ebbtide._store.cache.sameness import find_difference

Load = Callable[[], Any]
Transform = Callable[[Any], Any]
# Gives the number of samples in all, if that is known.
Count = Callable[[], int] | None

# A process checks its first hits, more of them while that is cheap, and then a share.
_FIRST_CHECKS, _MOST_FIRST_CHECKS, _FIRST_CHECKS_SECONDS = 3, 32, 0.005
_HITS_PER_CHECK = 256
# Where checks are slow, the next of that share waits this many times as long as one takes.
_REST_PER_CHECK = 100
# After this many refusals in a row, values are not even packed for a while.
_REFUSALS_TO_PAUSE, _PAUSE_SECONDS = 4, 0.25


class CacheInfo(NamedTuple):
    """A cache's figures, of all processes together."""

    hits: int
    misses: int
    entries: int
    bytes: int


def _info(cache: Cache) -> CacheInfo:
    """For a notice, which must not fail the program."""
    try:
        return CacheInfo(*cache.info())
    except Error:
        return CacheInfo(0, 0, 0, 0)


class _Habits:
    """What one process has seen of a cache. A forked child starts afresh."""

    def __init__(self) -> None:
        self.lineage = forks.lineage
        self.hits = self.checks = self.refusals = 0
        self.checking_seconds = self.rested_at = self.paused_until = 0.0
        self.lends = True

    def is_check_due(self) -> bool:
        self.hits += 1
        is_cheap = self.checking_seconds < _FIRST_CHECKS_SECONDS
        first_checks = _MOST_FIRST_CHECKS if is_cheap else _FIRST_CHECKS
        if self.hits <= first_checks:
            return True
        return self.hits % _HITS_PER_CHECK == 0 and self.rested_at <= time.monotonic()

    def note_check(self, seconds: float) -> None:
        self.checking_seconds += seconds
        self.checks += 1
        if (usual := self.checking_seconds / self.checks) > _FIRST_CHECKS_SECONDS:
            self.rested_at = time.monotonic() + _REST_PER_CHECK * usual

    def note_admission(self, is_admitted: bool) -> None:
        self.refusals = 0 if is_admitted else self.refusals + 1
        if self.refusals >= _REFUSALS_TO_PAUSE:
            self.paused_until = time.monotonic() + _PAUSE_SECONDS


class Memo:
    def __init__(self, link: Link, label: str, verifies: bool) -> None:
        self.link, self.label, self.verifies = link, label, verifies
        self._habits = _Habits()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self.link, self.label, self.verifies)

    def get(self, key: bytes, load: Load, count: Count, transform: Transform | None) -> Any:
        if self._habits.lineage != forks.lineage:
            self._habits = _Habits()
        if transform is None:
            return self._fetch(key, load, count, copy_part)
        if not self._habits.lends:
            return transform(self._fetch(key, load, count, copy_part))
        loan = entries.Loan()
        sample = transform(self._fetch(key, load, count, loan.own))
        if not loan.end():
            self._habits.lends = False
        return sample

    def _fetch(self, key: bytes, load: Load, count: Count, own: Callable[[Buffer], Buffer]) -> Any:
        cache = self.link.cache()
        try:
            parts = cache and cache.get(key)
        except Error:
            cache = None
        if cache is None:
            return load()
        if not parts:
            value = load()
            self._offer(cache, key, value, count)
            return value
        try:
            value = entries.unpack(parts, own)
        except Exception as error:
            self._skip(cache, error)
            return load()
        finally:
            # They keep their chunk from going back.
            parts.clear()
        if self.verifies and self._habits.is_check_due():
            self._check(value, load)
        # By the first hit after that, a function has been asked for each of its samples once.
        if cache.take_turn_to_tell():
            self._tell_share(cache, count)
        return value

    def _offer(self, cache: Cache, key: bytes, value: Any, count: Count) -> None:
        if time.monotonic() < self._habits.paused_until:
            return
        try:
            is_admitted = cache.put(key, entries.pack(value))
        except Error:
            self._habits.note_admission(False)
        except Exception as error:
            self._skip(cache, error)
        else:
            self._habits.note_admission(is_admitted)
            is_full = self._habits.refusals == _REFUSALS_TO_PAUSE
            if is_full and (count or not _info(cache).entries) and cache.take_turn_to_tell():
                self._tell_share(cache, count)

    def _skip(self, cache: Cache, error: Exception) -> None:
        if cache.note_skipping():
            notices.warn(f"{self.label} gives a value that cannot be cached: {error!s:.400}")

    def _tell_share(self, cache: Cache, count: Count) -> None:
        info = _info(cache)
        total = max(count() if count else info.misses, info.entries, 1)
        share = (
            f"{100 * info.entries // total}% fitted: {info.entries} of {'' if count else 'about '}"
            f"{total} samples, in {format_size(info.bytes)}. The rest"
        )
        share = share if info.entries else "0% fitted, so every sample"
        notices.warn(f"the cache of {self.label} is full. {share} is loaded each time.")

    def _check(self, cached: Any, load: Load) -> None:
        began = time.perf_counter()
        way = find_difference(cached, load())
        self._habits.note_check(time.perf_counter() - began)
        if way is None:
            return
        name = self.link.name
        rename = f" If it is not what filled the cache {name!r:.200}, change name=." if name else ""
        raise InvalidInput(
            f"{self.label} gave a different sample{way:.200} when it was loaded again, so the "
            "cache would freeze what should vary. Move random augmentation out of it, into "
            f"ebbtide.cached(..., transform=).{rename} verify=False turns this check off."
        )

    def info(self) -> CacheInfo:
        cache = self.link.cache()
        return CacheInfo(*cache.info()) if cache else CacheInfo(0, 0, 0, 0)

    def clear(self) -> None:
        self._habits = _Habits()
        self.link.clear()
