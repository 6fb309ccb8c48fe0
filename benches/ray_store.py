"""Unmodified Ray programs under `ebbtide run --ray`, each beside the same on a stock Ray."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import MIB, heading, row, size_text, time_text

WORKLOADS = Path(__file__).with_name("workloads")
UNDER_RAY = [str(Path(sys.executable).with_name("ebbtide")), "run", "--ray", "--"]
ROUNDS = int(os.environ.get("ROUNDS", 4))

Figures = dict[str, float]


def compare(program: str, *arguments: str, rounds: int = ROUNDS) -> tuple[Figures, Figures]:
    """Ours and stock's: the medians of runs that take turns."""

    def run(launcher: list[str]) -> Figures:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            command = [*launcher, sys.executable, str(WORKLOADS / program), *arguments]
            environment = os.environ | {"RAY_TMPDIR": directory}
            result = subprocess.run(command, env=environment, capture_output=True, check=True)
        figures: Figures = json.loads(result.stdout.splitlines()[-1])
        return figures

    def medians(runs: list[Figures]) -> Figures:
        return {key: statistics.median(run[key] for run in runs) for key in runs[0]}

    ours, stock = [], []
    for number in range(rounds):
        # Memory that was freed a moment ago is quicker to get, so neither is always second.
        for is_ours in (True, False) if number % 2 else (False, True):
            (ours if is_ours else stock).append(run(UNDER_RAY if is_ours else []))
    return medians(ours), medians(stock)


def memory_row(measure: str, ours: Figures, stock: Figures) -> None:
    texts = size_text(ours["held_mib"] * MIB), f"Ray {size_text(stock['held_mib'] * MIB)}"
    row(f"{measure}: MiB beyond the live", *texts, ours["held_mib"] - ours["live_mib"], "<= 32")


def rate_row(measure: str, ours: float, stock: float) -> None:
    row(
        f"{measure}: times stock's rate",
        f"{ours:.1f}/s",
        f"Ray {stock:.1f}/s",
        ours / stock,
        ">= 0.95",
    )


def ray_tide() -> None:
    heading("Bursts of 1 GiB on Ray, in objects of 16 MiB", "Figure")
    ours, stock = compare("ray_tide.py")
    memory_row("Held 5 s after a burst", ours, stock)
    rate_row("The first burst", ours["cold"], stock["cold"])
    rate_row("Steady churn", ours["steady"], stock["steady"])
    rate_row("After a rest, beside stock's first", ours["after_rest"], stock["cold"])
    ours, stock = compare("ray_shapes.py", "recurring")
    rate_row("A burst that recurs", ours["rate"], stock["rate"])


def ray_shapes() -> None:
    heading("Other work on Ray", "Figure")
    for shape, measure in [
        ("mixed", "Objects of 100 KiB to 16 MiB"),
        ("data", "Ray Data"),
        ("spilling", "Twice the store's size"),
    ]:
        ours, stock = compare("ray_shapes.py", shape)
        memory_row(measure, ours, stock)
        rate_row(measure, ours["rate"], stock["rate"])


def ray_clients() -> None:
    heading("Puts of 4 MiB by 64 clients on Ray, in waves", "Times stock")
    ours, stock = compare("ray_shapes.py", "clients", rounds=1)
    for key, measure in [("median", "The median"), ("p99", "The 99th percentile")]:
        row(measure, time_text(ours[key]), f"Ray {time_text(stock[key])}", ours[key] / stock[key])
