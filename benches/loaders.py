"""Unmodified loaders with 2 workers, with and without `ebbtide run`, and beside its rivals."""

import ctypes.util
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from harness import MIB, meminfo_bytes

WORKLOADS = Path(__file__).with_name("workloads")
EBBTIDE_RUN = [str(Path(sys.executable).with_name("ebbtide")), "run", "--"]
ROUNDS = int(os.environ.get("ROUNDS", 3))
NO_LOSS = 0.97

# Each workload's arguments, and how many times stock's rate it should reach.
TARGETS = {
    "torch_loader.py img_f32": 4,
    "torch_loader.py img_u8": 4,
    "torch_loader.py varlen": 4,
    "torch_loader.py jpeg_f32": 2,
    "torch_loader.py tokens3": 2.5,
    "torch_loader.py tokens16": 2.5,
    "torch_loader.py ragged": 10,
    "batch_kinds.py image": 4,
    "batch_kinds.py detection": 4,
    "batch_kinds.py jagged --batches 200": 3.5,
    "batch_kinds.py sparse --batches 200": 3.5,
    "batch_kinds.py pictures": 3,
    "batch_kinds.py encoded --batches 120": 4,
    "batch_kinds.py arrow --batches 120": 10,
    "batch_kinds.py pandas --batches 120": 8,
    "batch_kinds.py polars --batches 120": 8,
    "batch_kinds.py masked --batches 120": 10,
    "batch_kinds.py blob --batches 120": 6,
    "padding_collator.py": NO_LOSS,
    "grain_loader.py img_f32": 4,
    "grain_loader.py img_f32 --api loader --threads 16": 2,
    "grain_loader.py tokens3": NO_LOSS,
    "pool_arrays.py pool --kib 1024 --batches 1000": 8,
    "pool_arrays.py pool": 8,
    "pool_arrays.py executor --kib 1024 --batches 1000": 8,
    "pool_arrays.py executor": 8,
    "pool_arrays.py pool --kib 16 --batches 10000": NO_LOSS,
    "small_items.py numbers": NO_LOSS,
    "small_items.py arrays": NO_LOSS,
    "small_items.py pool": NO_LOSS,
    "training_loop.py": NO_LOSS,
    # These two are for the peak of memory.
    "slow_consumer.py imap": NO_LOSS,
    "slow_consumer.py queue": NO_LOSS,
}


# A prefix for the command, and its environment.
Way = tuple[list[str], dict[str, str]]


def in_use_bytes() -> int:
    return meminfo_bytes("AnonPages") + meminfo_bytes("Shmem")


class Run(NamedTuple):
    checksum: str
    rate: float
    # For each batch, of the whole machine.
    cpu_ms: float
    # Of the machine's heap and shared memory.
    peak_mib: float


def once(prefix: list[str], workload: str, environment: dict[str, str]) -> Run:
    program, *arguments = workload.split()
    command = [*prefix, sys.executable, str(WORKLOADS / program), *arguments]
    time.sleep(0.3)
    baseline = peak = in_use_bytes()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        while process.poll() is None:
            peak = max(peak, in_use_bytes())
            time.sleep(0.02)
        output = process.communicate()[0]
    printed = re.search(r"checksum=(\w+) batches/s=([\d.]+)(?: cpu_ms=([\d.]+))?", output)
    assert printed and process.returncode == 0, f"{workload} failed"
    return Run(printed[1], float(printed[2]), float(printed[3] or "nan"), (peak - baseline) / MIB)


def chosen(pattern: str = "") -> list[str]:
    patterns = pattern, os.environ.get("WORKLOAD", "")
    return [name for name in TARGETS if all(re.search(part, name) for part in patterns)]


def take_turns(workload: str, ways: list[Way], count: int) -> list[list[Run]]:
    """Each way's runs."""
    rounds = [[once(prefix, workload, env) for prefix, env in ways] for _ in range(count)]
    checksums = {run.checksum for runs in rounds for run in runs}
    assert len(checksums) == 1, f"{workload} gave different results: {checksums}"
    return [list(runs) for runs in zip(*rounds, strict=True)]


def median(runs: list[Run], field: str) -> float:
    return float(statistics.median(getattr(run, field) for run in runs))


def lead(ours: list[Run], theirs: list[Run]) -> float:
    """Each against the run beside it, because the machine's speed drifts."""
    return statistics.median(a.rate / b.rate for a, b in zip(ours, theirs, strict=True))


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(title: str, *cells: str) -> None:
    print(f"\n### {title}\n")
    print_row(*cells)
    print_row(*["---"] * len(cells))


def loaders() -> None:
    print_heading(
        "Loaders, in batches a second",
        *("Workload", "Stock", "ebbtide", "Times stock", "Target"),
        *("CPU ms, stock", "CPU ms, ebbtide", "Peak MiB, stock", "Peak MiB, ebbtide"),
    )
    for workload in chosen():
        # These runs are the shortest, and so the noisiest.
        count = 2 * ROUNDS + 1 if re.search("small_items|--kib", workload) else ROUNDS
        both = stock, ours = take_turns(workload, [([], {}), (EBBTIDE_RUN, {})], count)
        gain, target = lead(ours, stock), TARGETS[workload]
        peaks = [median(runs, "peak_mib") for runs in both]
        print_row(
            f"`{workload}`",
            *(f"{median(runs, 'rate'):,.1f}" for runs in both),
            f"{gain:.2f}",
            f"≥ {target}" + ("" if gain >= target else " **missed**"),
            *(f"{median(runs, 'cpu_ms'):.3g}" for runs in both),
            f"{peaks[0]:.0f}",
            f"{peaks[1]:.0f}" + ("" if peaks[1] <= 1.25 * peaks[0] else " **over 1.25 times**"),
        )


def preloading(library: str) -> dict[str, str]:
    found = ctypes.util.find_library(library)
    assert found, f"lib{library} is not installed"
    return {"LD_PRELOAD": found}


def loader_rivals() -> None:
    tcmalloc = preloading("tcmalloc_minimal")
    rivals = {
        "Stock, tcmalloc": tcmalloc,
        "Stock, jemalloc": preloading("jemalloc"),
        "torchdata.nodes": tcmalloc | {"LOADER": "nodes"},
        "SPDL": tcmalloc | {"LOADER": "spdl"},
    }
    print_heading(
        "Loaders beside their rivals, in batches a second (and CPU ms for each)",
        *("Workload", "ebbtide", *rivals, "Times the best"),
    )
    for workload in chosen("torch_loader|batch_kinds"):
        # A pool's workloads have no loader to replace.
        is_pool = re.search("arrow|pandas|polars|masked|blob", workload)
        ways: list[Way] = [
            ([], env) for env in rivals.values() if not (is_pool and "LOADER" in env)
        ]
        ours, *theirs = take_turns(workload, [(EBBTIDE_RUN, {}), *ways], ROUNDS)
        print_row(
            f"`{workload}`",
            *(f"{median(r, 'rate'):,.0f} ({median(r, 'cpu_ms'):.3g})" for r in (ours, *theirs)),
            *[""] * (len(rivals) - len(theirs)),
            f"{min(lead(ours, runs) for runs in theirs):.2f}",
        )
