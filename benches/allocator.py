"""A loop that allocates, fills and frees, with NumPy's own allocator and with ours."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

import ebbtide.numpy
from harness import KIB, MIB, heading, row, seconds_per_call, size_text, time_text


def churn(
    context: Callable[[], contextlib.AbstractContextManager[object]], nbytes: int, count: int
) -> None:
    with context():
        for _ in range(count):
            np.empty(nbytes, np.uint8).fill(1)


def allocator() -> None:
    heading("Allocate, fill and free under `ebbtide.numpy.allocator()`", "Times faster")
    for nbytes in (KIB, 16 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB):
        count = max(2, min(5000, 256 * MIB // nbytes))
        ways = (ebbtide.numpy.allocator, contextlib.nullcontext)
        times = seconds_per_call(
            *(functools.partial(churn, way, nbytes, count) for way in ways), rounds=15
        )
        ours, theirs = (seconds / count for seconds in times)
        target = ">= 2" if nbytes >= 64 * MIB else ">= 0.97"
        row(size_text(nbytes), time_text(ours), f"glibc {time_text(theirs)}", theirs / ours, target)
