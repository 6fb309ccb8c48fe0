"""What a store costs when it is not working: memory left over, start-up, and idle time."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import ebbtide
import peers
from harness import MIB, heading, meminfo_bytes, row, time_text

OBJECTS = 2048


def held_mib(put: Callable[[np.ndarray], object], keep_every: int) -> float:
    """Growth of the machine's `Shmem`, 5 s after the drop."""
    before, array = meminfo_bytes("Shmem"), np.ones(MIB, np.uint8)
    refs = [put(array) for _ in range(OBJECTS)]
    refs = refs[::keep_every] if keep_every else []
    time.sleep(5)
    return (meminfo_bytes("Shmem") - before) / MIB


def memory() -> None:
    heading("Memory held 5 s after dropping 2 GiB of 1 MiB objects", "MiB over live")
    for measure, keep_every in [("All dropped", 0), ("Every 16th kept, 128 MiB", 16)]:
        with peers.local_ray() as ray:
            theirs = held_mib(ray.put, keep_every)
        time.sleep(1)
        with ebbtide.connect(limit="4GiB") as store:
            ours = held_mib(store.put, keep_every)
        time.sleep(1)
        live = OBJECTS // keep_every if keep_every else 0
        row(measure, f"{ours:.1f} MiB", f"Ray {theirs:,.0f} MiB", ours - live, "<= 8")


def seconds_in_new_job(setup: str, timed: str) -> float:
    program = (
        f"import time; {setup}; t = time.perf_counter(); {timed}; print(time.perf_counter() - t)"
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith("EBBTIDE_")}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def idle_percent(store: ebbtide.Store) -> float:
    keeper = store.stats()["keeper_pid"]
    time.sleep(3)
    before = cpu_seconds(keeper)
    time.sleep(5)
    return (cpu_seconds(keeper) - before) / 5 * 100


def start() -> None:
    heading("Starting", "Share")
    first_put = "ebbtide.connect().put(array)"
    prepare = "import numpy; array = numpy.ones(1000)"
    cases = [
        (f"{prepare}; import ebbtide", first_put),
        (prepare, f"import ebbtide; {first_put}"),
        ("pass", "import numpy"),
    ]
    runs = [[seconds_in_new_job(*case) for case in cases] for _ in range(15)]
    connect, with_import, numpy = map(statistics.median, zip(*runs, strict=True))
    peer = f"`import numpy` {time_text(numpy)}"
    row("`connect()` and the first put", time_text(connect), peer, connect / numpy, "<= 0.5")
    row("The same with `import ebbtide`", time_text(with_import), peer, with_import / numpy)


def idle() -> None:
    heading("An idle store", "% of a core")
    store = ebbtide.connect(limit="1GiB")
    refs = [store.put(b"") for _ in range(1_000_000)]
    row(f"{len(refs):,} objects, 1 process", "", "", idle_percent(store), "<= 0.5")
    refs.clear()
    release, hold = os.pipe()
    for _ in range(499):
        if os.fork() == 0:
            os.close(hold)
            os._exit(len(os.read(release, 1)))
    row("500 processes", "", "", idle_percent(store), "<= 0.5")
    os.close(hold)
    for _ in range(499):
        os.wait()
