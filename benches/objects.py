"""Put, get and release in one process."""

import functools
import random
import statistics
import time
from multiprocessing import shared_memory

import numpy as np

import ebbtide
import peers
from harness import GIB, KIB, MIB, array_at, heading, row, seconds_per_call, size_text, time_text

SMALL = {100: 5, 4 * KIB: 5, 128 * KIB: 2}


def small() -> None:
    heading("Put, get and release of small arrays", "Times faster")
    store = ebbtide.connect()
    for nbytes, target in SMALL.items():
        array = array_at(nbytes, 0)
        ours, arrays, pointers = seconds_per_call(
            lambda array=array: store.get(store.put(array)), *peers.iceoryx2_round_trips(array)
        )
        start = size_text(nbytes), time_text(ours)
        row(*start, f"iceoryx2 {time_text(arrays)}", arrays / ours, f">= {target}")
        row(*start, f"iceoryx2, pointers only {time_text(pointers)}", pointers / ours)
    with peers.local_ray() as ray:
        for nbytes in SMALL:
            array = array_at(nbytes, 0)
            ours, theirs = seconds_per_call(
                lambda array=array: store.get(store.put(array)),
                lambda array=array: ray.get(ray.put(array)),
            )
            row(
                size_text(nbytes),
                time_text(ours),
                f"Ray {time_text(theirs)}",
                theirs / ours,
                ">= 100",
            )


def large() -> None:
    heading(
        "Put, get and release of large arrays, at the worst of six source alignments",
        "Times a copy",
    )
    store = ebbtide.connect()
    for nbytes in (MIB, 16 * MIB, 256 * MIB):
        # The peer always has the best alignment: both ends at the start of a page.
        copy = functools.partial(np.copyto, array_at(nbytes, 0), array_at(nbytes, 0))
        pairs = []
        for offset in (0, 1, 16, 48, 2048, 4080):
            array = array_at(nbytes, offset)
            pairs.append(seconds_per_call(lambda array=array: store.get(store.put(array)), copy))
        ours, theirs = max(pairs, key=lambda pair: pair[0] / pair[1])
        row(
            size_text(nbytes),
            time_text(ours),
            f"one warm copy {time_text(theirs)}",
            ours / theirs,
            "<= 1.15",
        )


def cold() -> None:
    heading("Putting 1 GiB into cold memory", "Times faster")
    store, whole = ebbtide.connect(), array_at(GIB, 16)

    def ours(pieces: list[np.ndarray]) -> float:
        started = time.perf_counter()
        refs = [store.put(piece) for piece in pieces]
        seconds = time.perf_counter() - started
        del refs
        store.trim()
        return seconds

    def theirs(pieces: list[np.ndarray]) -> float:
        started, segments = time.perf_counter(), []
        for piece in pieces:
            segments.append(shared_memory.SharedMemory(create=True, size=piece.nbytes))
            np.copyto(np.ndarray(piece.nbytes, np.uint8, segments[-1].buf), piece)
            segments[-1].close()
        seconds = time.perf_counter() - started
        for segment in segments:
            segment.unlink()
        return seconds

    for nbytes in (GIB, MIB, 64 * KIB):
        pieces = np.split(whole, GIB // nbytes)
        # Back to back and without the first: a virtual machine is slow to give untouched memory.
        mine, other = (
            statistics.median([run(pieces) for _ in range(6)][1:]) for run in (ours, theirs)
        )
        peer, target = f"shared_memory {time_text(other)}", ">= 3" if nbytes == GIB else ""
        row(f"In objects of {size_text(nbytes)}", time_text(mine), peer, other / mine, target)


def many() -> None:
    heading("A random get among many live objects", "Times the cost")
    array, gets = np.zeros(100, np.uint8), 200_000

    def reader(count: int) -> functools.partial[None]:
        store = ebbtide.connect(limit="1GiB")
        refs = [store.put(array) for _ in range(count)]
        return functools.partial(read, store, random.choices(refs, k=gets), refs)

    def read(store: ebbtide.Store, chosen: list[ebbtide.Ref], _alive: object) -> None:
        for ref in chosen:
            store.get(ref)

    few, lots = (seconds / gets for seconds in seconds_per_call(reader(1000), reader(1_000_000)))
    row("1,000,000 objects", time_text(lots), f"among 1,000: {time_text(few)}", lots / few, "<= 4")
