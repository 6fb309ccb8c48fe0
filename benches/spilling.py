"""Four times a store's limit, to disk and back. SPILL_DIR picks the disk."""

import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ebbtide
from harness import MIB, heading, row, size_text

LIMIT = 256 * MIB
TOTAL = 4 * LIMIT
ROUNDS = 3


def there_and_back(put: Callable[[Any], Any], get: Callable[[Any], Any], nbytes: int) -> float:
    """Seconds. Every page carries its object's number, which is checked."""
    array, refs = np.random.default_rng(0).integers(0, 1 << 62, nbytes // 8), []
    started = time.perf_counter()
    for number in range(TOTAL // nbytes):
        array[::512] = number
        refs.append(put(array))
    for number, ref in enumerate(refs):
        assert (get(ref)[::512] == number).all()
    seconds = time.perf_counter() - started
    array[::512] = 0
    assert np.array_equal(get(refs[0]), array)
    return seconds


def through_the_store(directory: str, nbytes: int) -> float:
    with ebbtide.connect(limit=LIMIT, spill_dir=directory) as store:
        return there_and_back(store.put, store.get, nbytes)


def through_a_file(directory: str, flags: int) -> float:
    """Seconds to write and flush one file, and to read it from the disk, 8 MiB at a time."""
    # Huge pages, as the store has, let the disk take larger requests.
    chunk = mmap.mmap(-1, 8 * MIB, mmap.MAP_PRIVATE)
    chunk.madvise(mmap.MADV_HUGEPAGE)
    chunk.write(os.urandom(len(chunk)))
    file = os.open(directory, os.O_TMPFILE | os.O_RDWR | flags, 0o600)
    started = time.perf_counter()
    for _ in range(TOTAL // len(chunk)):
        os.write(file, chunk)
    os.fsync(file)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    for offset in range(0, TOTAL, len(chunk)):
        os.preadv(file, [chunk], offset)
    seconds = time.perf_counter() - started
    os.close(file)
    return seconds


def through_ray(directory: str, sizes: list[int]) -> list[float]:
    """Ray does not flush, so with free memory it spills to the page cache and not to the disk."""
    import ray

    ray.init(
        num_cpus=1,
        object_store_memory=LIMIT,
        object_spilling_directory=directory,
        include_dashboard=False,
        logging_level="error",
        log_to_driver=False,
    )
    try:
        # The first round starts its workers, so the better of two counts.
        return [min(there_and_back(ray.put, ray.get, nbytes) for _ in range(2)) for nbytes in sizes]
    finally:
        ray.shutdown()


def speed(seconds: float) -> str:
    return f"{2 * TOTAL / seconds / 1e9:.2f} GB/s"


def spilling() -> None:
    heading(f"Spilling {size_text(TOTAL)} through {size_text(LIMIT)} and back", "Times as fast")
    sizes = [MIB, 8 * MIB, 64 * MIB]
    with tempfile.TemporaryDirectory(dir=os.environ.get("SPILL_DIR", "/var/tmp")) as directory:
        # A virtual disk is slow the first time that its blocks are written.
        through_a_file(directory, os.O_DIRECT)
        rounds = [
            [through_a_file(directory, flags) for flags in [0, os.O_DIRECT]]
            + [through_the_store(directory, nbytes) for nbytes in sizes]
            for _ in range(ROUNDS)
        ]
        cached, direct, *ours = map(statistics.median, zip(*rounds, strict=True))
        plain, rays = min(cached, direct), through_ray(directory, sizes)
    for nbytes, seconds, ray in zip(sizes, ours, rays, strict=True):
        measure = f"Objects of {size_text(nbytes)}"
        row(measure, speed(seconds), f"plain file: {speed(plain)}", plain / seconds, ">= 0.8")
        row(measure, speed(seconds), f"Ray: {speed(ray)}", ray / seconds, ">= 1")
