"""Timing, and the rows of the report."""

import operator
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ROUNDS = 7
ROUND_SECONDS = 0.1


def size_text(nbytes: float) -> str:
    for unit, name in [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")]:
        if nbytes >= unit:
            return f"{nbytes / unit:.4g} {name}"
    return f"{nbytes:.0f} B"


def time_text(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def row(measure: str, ours: str, peer: str, figure: float, target: str = "") -> None:
    """`target` is a comparison such as ">= 5", which `figure` is held to."""
    verdict = "none"
    if target:
        sign, bound = target.split()
        holds = {">=": operator.ge, "<=": operator.le}[sign](figure, float(bound))
        verdict = target.replace(">=", "≥").replace("<=", "≤") + ("" if holds else " **missed**")
    digits = 0 if figure >= 100 else 2
    print(f"| {measure} | {ours} | {peer} | {figure:.{digits}f} | {verdict} |", flush=True)


def heading(title: str, figure: str) -> None:
    print(f"\n### {title}\n\n| Measure | ebbtide | Peer | {figure} | Target |")
    print("| --- | --- | --- | --- | --- |", flush=True)


def array_at(nbytes: int, page_offset: int) -> np.ndarray:
    """Filled bytes that start `page_offset` into a page."""
    room = np.ones(nbytes + 8 * KIB, np.uint8)
    start = -room.ctypes.data % (4 * KIB) + page_offset
    return room[start : start + nbytes]


def seconds_per_call(*calls: Callable[[], object], rounds: int = ROUNDS) -> list[float]:
    """The median for each, from rounds that take turns so that all meet the same noise."""
    counts = []
    for call in calls:
        call()
        count = 1
        while (seconds := _repeat(call, count)) < ROUND_SECONDS / 10:
            count *= 4
        counts.append(max(2, int(count * ROUND_SECONDS / seconds)))
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, count, times in zip(calls, counts, samples, strict=True):
            call()
            times.append(_repeat(call, count) / count)
    return [statistics.median(times) for times in samples]


def _repeat(call: Callable[[], object], count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - started


def meminfo_bytes(key: str) -> int:
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(lines[key].split()[0]) * KIB
