"""Arrays from one process to another."""

import collections
import functools
import multiprocessing
import statistics
import time
from typing import Any

import faster_fifo
import numpy as np

import ebbtide
from harness import KIB, MIB, array_at, heading, row, seconds_per_call

DEPTH = 8


class Fifo:
    """faster-fifo with room for as many, read with `get_many` as its docs advise."""

    def __init__(self, nbytes: int) -> None:
        self._queue = faster_fifo.Queue(DEPTH * (nbytes + KIB))
        self._received: collections.deque[Any] = collections.deque()
        self.put = self._queue.put

    def get(self) -> Any:
        if not self._received:
            self._received.extend(self._queue.get_many())
        return self._received.popleft()


def produce(queue: Any, nbytes: int, count: int) -> None:
    array = array_at(nbytes, 16)
    for _ in range(count):
        queue.put(array)


def arrays_per_second(queue: Any, nbytes: int, count: int) -> float:
    """The receiver reads one byte of each page, so that it pays for mapping them."""
    warm_up = 4 * DEPTH
    producer = multiprocessing.Process(target=produce, args=(queue, nbytes, warm_up + count))
    producer.start()
    for number in range(warm_up + count):
        if number == warm_up:
            started = time.perf_counter()
        assert 0 not in queue.get()[:: 4 * KIB].tobytes()
    seconds = time.perf_counter() - started
    producer.join()
    return count / seconds


def queue() -> None:
    heading(f"A queue of depth {DEPTH} between two processes", "Ratio")
    rates = [
        (
            arrays_per_second(ebbtide.Queue(DEPTH), 4 * KIB, 100_000),
            arrays_per_second(multiprocessing.Queue(DEPTH), 4 * KIB, 10_000),
        )
        for _ in range(5)
    ]
    ours, theirs = map(statistics.median, zip(*rates, strict=True))
    row("4 KiB", f"{ours:,.0f}/s", f"multiprocessing.Queue {theirs:,.0f}/s", ours / theirs, ">= 4")

    for label, nbytes, count in [("4 KiB", 4 * KIB, 30_000), ("1 MiB", MIB, 1000)]:
        rates = [
            (
                arrays_per_second(ebbtide.Queue(DEPTH), nbytes, count),
                arrays_per_second(Fifo(nbytes), nbytes, count),
            )
            for _ in range(5)
        ]
        ours, theirs = map(statistics.median, zip(*rates, strict=True))
        row(label, f"{ours:,.0f}/s", f"faster-fifo {theirs:,.0f}/s", ours / theirs, ">= 1.3")

    nbytes = 16 * MIB
    copy = functools.partial(np.copyto, array_at(nbytes, 0), array_at(nbytes, 0))
    rates = [
        (
            arrays_per_second(ebbtide.Queue(DEPTH), nbytes, 300),
            1 / seconds_per_call(copy, rounds=3)[0],
        )
        for _ in range(5)
    ]
    ours, theirs = (statistics.median(rate) * nbytes / 1e9 for rate in zip(*rates, strict=True))
    row("16 MiB", f"{ours:.1f} GB/s", f"one warm copy {theirs:.1f} GB/s", ours / theirs, ">= 0.7")
