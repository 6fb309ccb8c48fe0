"""Loaders on a machine with a GPU: stock, under `ebbtide run`, and under `ebbtide run --pin`."""

import statistics

from harness import heading, row
from loaders import EBBTIDE_RUN, ROUNDS, TARGETS, once

PINNING = [*EBBTIDE_RUN[:-1], "--pin", "--"]
WORKERS = [2, 8, 14]


def compare(workload: str, prefixes: dict[str, list[str]], target: str = "") -> None:
    """`target` is for the last of `prefixes`."""
    ways = [[], *prefixes.values()]
    rounds = [[once(prefix, workload, {}) for prefix in ways] for _ in range(ROUNDS)]
    checksums = {run[0] for runs in rounds for run in runs}
    assert len(checksums) == 1, f"{workload} gave different results: {checksums}"
    stock, *ours = (statistics.median(run[1] for run in runs) for runs in zip(*rounds, strict=True))
    for name, rate in zip(prefixes, ours, strict=True):
        own_target = target if name == [*prefixes][-1] else ""
        row(f"`{workload}`, {name}", f"{rate:.1f}", f"{stock:.1f}", rate / stock, own_target)


def gpu() -> None:
    heading("To the GPU with pin_memory=True, in batches a second", "Times stock")
    both = {"`run`": EBBTIDE_RUN, "`run --pin`": PINNING}
    for workers in WORKERS:
        compare(f"gpu_loader.py --workers {workers}", both, ">= 10" if workers == 8 else "")
    compare("gpu_loader.py --workers 8 --train", both)
    heading("Loaders on the same machine, in batches a second", "Times stock")
    for workload in (name for name in TARGETS if name.startswith("torch_loader.py")):
        for workers in WORKERS:
            compare(f"{workload} --workers {workers} --batches 400", {"`run`": EBBTIDE_RUN})


if __name__ == "__main__":
    gpu()
