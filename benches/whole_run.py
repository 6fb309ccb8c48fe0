"""One training job from its start to its exit, with and without ebbtide.

`CHART=docs/training.png` also draws the README's picture, of each side's median run.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import MIB, meminfo_bytes

PROGRAM = [sys.executable, str(Path(__file__).with_name("workloads") / "photo_training.py")]
RUN = [str(Path(sys.executable).with_name("ebbtide")), "run", "--"]
SIDES = {
    "stock": PROGRAM,
    "ebbtide run": [*RUN, *PROGRAM],
    "ebbtide run, with cached": [*RUN, *PROGRAM, "--cached"],
}
COLOURS = ["#6c757d", "#e8890c", "#0b7285"]
ROUNDS = int(os.environ.get("ROUNDS", 3))


@dataclasses.dataclass
class Run:
    seconds: float
    # Both by the seconds since the start.
    losses: dict[float, float]
    memory_mib: dict[float, float]


def used_mib() -> float:
    return (meminfo_bytes("AnonPages") + meminfo_bytes("Shmem")) / MIB


def measure(command: list[str]) -> Run:
    before, started, memory_mib = used_mib(), time.monotonic(), {}
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        while job.poll() is None:
            memory_mib[time.monotonic() - started] = used_mib() - before
            time.sleep(0.05)
        seconds = time.monotonic() - started
        assert job.returncode == 0
        losses = {at - started: loss for at, loss in map(json.loads, job.stdout)}
    return Run(seconds, losses, memory_mib)


def training() -> None:
    runs: dict[str, list[Run]] = {name: [] for name in SIDES}
    with tempfile.TemporaryDirectory() as photos:
        subprocess.run([*PROGRAM, photos, "--write"], check=True)
        for _ in range(ROUNDS):
            for name, command in SIDES.items():
                runs[name].append(measure([*command, photos]))
    curves = {tuple(run.losses.values()) for side in runs.values() for run in side}
    assert len(curves) == 1, "the losses differ"

    print("\n### A training job from start to exit, with equal losses at every step\n")
    print("| Side | Seconds | Each run | Peak MiB |\n| --- | --- | --- | --- |")
    medians = {}
    for name, side in runs.items():
        medians[name] = run = sorted(side, key=lambda run: run.seconds)[len(side) // 2]
        each = ", ".join(f"{one.seconds:.1f}" for one in side)
        print(f"| {name} | {run.seconds:.1f} | {each} | {max(run.memory_mib.values()):.0f} |")
    if path := os.environ.get("CHART"):
        draw(medians, path)


def draw(runs: dict[str, Run], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.9), layout="constrained")
    loss_axes, memory_axes = figure.subplots(1, 2, sharex=True, width_ratios=[3, 2])
    for (name, run), colour in zip(runs.items(), COLOURS, strict=True):
        label = f"{name}: {run.seconds:.1f} s"
        loss_axes.plot(run.losses.keys(), run.losses.values(), color=colour, label=label)
        memory_axes.plot(run.memory_mib.keys(), run.memory_mib.values(), color=colour)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(runs))
    for axes, title in [(loss_axes, "Training loss"), (memory_axes, "Memory, MiB")]:
        axes.set(xlabel="Seconds since the command started", ylabel=title, xlim=0, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
