"""How cost grows with the number of busy members."""

import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import ebbtide
from footprint import cpu_seconds
from harness import KIB, array_at, time_text

SECONDS = 2.0
STEP = 20
FORK = multiprocessing.get_context("fork")


def cpu_per_call(members: int, work: Callable[[], object], keeper: int) -> float:
    """CPU time, the keeper's too, since wall time would only count the cores."""
    started, reports = FORK.Barrier(members + 1), FORK.SimpleQueue()
    deadline = FORK.RawValue("d", float("inf"))

    def member() -> None:
        work()
        started.wait()
        calls, before = 0, time.process_time()
        while time.monotonic() < deadline.value:
            for _ in range(STEP):
                work()
            calls += STEP
        reports.put((calls, time.process_time() - before))

    processes = [FORK.Process(target=member) for _ in range(members)]
    for process in processes:
        process.start()
    while started.n_waiting < members:
        time.sleep(0.01)
    keeper_before, deadline.value = cpu_seconds(keeper), time.monotonic() + SECONDS
    started.wait()
    calls, seconds = map(sum, zip(*(reports.get() for _ in processes), strict=True))
    seconds += cpu_seconds(keeper) - keeper_before
    for process in processes:
        process.join()
    return seconds / calls


def members() -> None:
    print("\n### CPU time for one call on 4 KiB, with every member busy\n")
    print("| Members | Put, get, release | Get of one shared object ", end="")
    print("| Put and get on one `ebbtide.Queue` | On one `multiprocessing.Queue` |")
    print("| --- " * 5 + "|")
    store, array = ebbtide.connect(), array_at(4 * KIB, 0)
    shared, keeper = store.put(array), store.stats()["keeper_pid"]

    def through(queue: Any) -> Callable[[], object]:
        return lambda: (queue.put(array), queue.get())

    for count in (2, 8, 32, 128, 256):
        works = [
            lambda: store.get(store.put(array)),
            lambda: store.get(shared),
            through(ebbtide.Queue()),
            through(FORK.Queue()),
        ]
        cells = [time_text(cpu_per_call(count, work, keeper)) for work in works]
        print(f"| {count} |", " | ".join(cells), "|", flush=True)
