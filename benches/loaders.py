"""Unmodified loaders with 2 workers, with and without `ebbtide run`."""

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
# Any malloc setting makes ebbtide leave the heap alone, and this one changes nothing else.
STOCK_HEAP = {"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}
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


def in_use_bytes() -> int:
    return meminfo_bytes("AnonPages") + meminfo_bytes("Shmem")


class Run(NamedTuple):
    checksum: str
    rate: float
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
        printed = re.search(r"checksum=(\w+) batches/s=([\d.]+)", process.communicate()[0])
    assert printed and process.returncode == 0, f"{workload} failed"
    return Run(printed[1], float(printed[2]), (peak - baseline) / MIB)


def loaders() -> None:
    print("\n### Loaders, in batches a second\n")
    print("| Workload | Stock | ebbtide | Times stock | Target | Without the heap ", end="")
    print("| Peak MiB, stock | Peak MiB, ebbtide |")
    print("| --- " * 8 + "|")
    for workload, target in TARGETS.items():
        if re.search(os.environ.get("WORKLOAD", ""), workload):
            compare(workload, target)


def compare(workload: str, target: float) -> None:
    # Small items leave the heap alone.
    ways = [([], {}), (EBBTIDE_RUN, {}), *[(EBBTIDE_RUN, STOCK_HEAP)] * (target > NO_LOSS)]
    # These runs are the shortest, and so the noisiest.
    count = 2 * ROUNDS + 1 if re.search("small_items|--kib", workload) else ROUNDS
    rounds = [[once(prefix, workload, env) for prefix, env in ways] for _ in range(count)]
    checksums = {run.checksum for runs in rounds for run in runs}
    assert len(checksums) == 1, f"{workload} gave different results: {checksums}"
    # Each against the stock run beside it, because the machine's speed drifts.
    _, gain, *untuned = (
        statistics.median(runs[way].rate / runs[0].rate for runs in rounds)
        for way in range(len(ways))
    )
    stock, ours = (statistics.median(runs[way].rate for runs in rounds) for way in (0, 1))
    peaks = [statistics.median(runs[way].peak_mib for runs in rounds) for way in (0, 1)]
    cells = [
        f"`{workload}`",
        f"{stock:,.1f}",
        f"{ours:,.1f}",
        f"{gain:.2f}",
        f"≥ {target}" + ("" if gain >= target else " **missed**"),
        "".join(f"{ratio:.2f}" for ratio in untuned),
        f"{peaks[0]:.0f}",
        f"{peaks[1]:.0f}" + ("" if peaks[1] <= 1.25 * peaks[0] else " **over 1.25 times**"),
    ]
    print("|", " | ".join(cells), "|", flush=True)
