"""Unmodified Ray programs under `ebbtide run --ray`, each beside the same on a stock Ray."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from harness import MIB, heading, row, size_text, time_text

WORKLOADS = Path(__file__).with_name("workloads")
UNDER_RAY = [str(Path(sys.executable).with_name("ebbtide")), "run", "--ray", "--"]
ROUNDS = int(os.environ.get("ROUNDS", 4))

Figures = dict[str, float]


class Turn(NamedTuple):
    objects: int
    alive: int
    # Then the next turn needs new pages.
    are_kept: bool = False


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


@contextlib.contextmanager
def taking_turns(launcher: list[str]) -> Iterator[Callable[[Turn], float]]:
    """A running Ray, as a function that gives the rate of one turn."""
    command = [*launcher, sys.executable, str(WORKLOADS / "ray_turns.py")]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        environment = os.environ | {"RAY_TMPDIR": directory}
        with subprocess.Popen(
            command, env=environment, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True
        ) as job:

            def take(turn: Turn) -> float:
                assert job.stdin and job.stdout
                print(*map(int, turn), file=job.stdin, flush=True)
                return float(job.stdout.readline())

            assert job.stdout and job.stdout.readline() == "ready\n"
            yield take


def ray_turns() -> None:
    """Between two whole runs, the machine drifts by more than these rates differ."""
    heading("Two running Rays that take turns, with objects of 16 MiB", "Figure")
    new_pages, churn, burst = Turn(16, 16, True), Turn(32, 8), Turn(64, 64)
    # The measure, our flags, our turn and stock's, the rest after each, and the pairs of turns.
    cases = [
        ("A first burst", [], new_pages, new_pages, 0, 12),
        (
            "After a rest, beside stock's first",
            ["--retain", "1s"],
            Turn(16, 16),
            new_pages,
            1.5,
            12,
        ),
        ("Steady churn", [], churn, churn, 0, 24),
        ("A burst that recurs", [], burst, burst, 2, 12),
    ]
    for measure, flags, our_turn, stock_turn, rest_seconds, count in cases:
        launcher = [*UNDER_RAY[:-1], *flags, "--"]
        with taking_turns(launcher) as ours, taking_turns([]) as stock:
            pairs = []
            for _ in range(count):
                our_rate = ours(our_turn)
                time.sleep(rest_seconds)
                pairs.append((our_rate, stock(stock_turn)))
                time.sleep(rest_seconds)
        # It takes two to learn that a burst recurs.
        rate_row(measure, *map(statistics.median, zip(*pairs[2:], strict=True)))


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
