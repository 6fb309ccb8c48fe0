"""What following each of `run --summary`'s kinds of advice gains, and what measuring costs."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import heading, row, time_text

WORKLOADS = Path(__file__).with_name("workloads")
EBBTIDE = str(Path(sys.executable).with_name("ebbtide"))
ROUNDS = int(os.environ.get("ROUNDS", 3))
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]

# What is planted, the limit that has to be named, and the change that the advice asks for.
# `{}` stands for the number of workers that it gives.
CASES = {
    "No workers": ("workers=0,sample_work=0.01,step_sleep=0.02", "too_few_workers", "workers={}"),
    "Too few workers": ("sample_work=0.01,batches=30", "too_few_workers", "workers={}"),
    "Too many workers": (
        "workers=24,batches=48,sample_work=0.005,step_work=0.002",
        "too_many_workers",
        "workers={}",
    ),
    "A starved trainer": (
        "workers=12,persistent=1,passes=2,batches=24,sample_work=0.005,step_work=0.025",
        "too_many_workers",
        "workers={}",
    ),
    "Workers that start slowly": (
        "workers=2,passes=5,batches=8,start_sleep=0.2,step_sleep=0.01",
        "starting",
        "persistent=1",
    ),
    "Slow storage": ("workers=2,sample_sleep=0.02,batches=32", "storage", "workers={}"),
    "Uneven samples": (
        "workers=4,batches=60,sample_sleep=0.005,slow_index=45,step_sleep=0.01",
        "uneven_samples",
        "slow_index=-1",
    ),
    "A slow sampler": ("sampler_sleep=0.005,step_sleep=0.01", "receiving", "sampler_sleep=0"),
    "Cores used up": ("workers=2,sample_work=0.01,batches=48", "cores", "sample_work=0.005"),
    "Not the limit (workers doubled)": ("sample_work=0.002,step_sleep=0.05", "none", "workers=2"),
}
# A job of its own, since OpenMP hangs in the fork of a process that has used it.
THREADS = ("workers=2,threads=4,products=1,batches=8", "too_many_threads", "threads=1")
SLOW_RANK = ("slow_rank=1,sample_sleep=0.02,step_sleep=0.02", "slow_rank", "workers={}")


def _loaders(launcher: list[str], plans: list[str]) -> list[dict[str, Any]]:
    """For each plan, the report's entry for the rank that waited most."""
    with tempfile.NamedTemporaryFile("r") as report:
        program = [sys.executable, "-W", "ignore", *launcher, WORKLOADS / "planted.py"]
        named = [f"Case{number}:{plan}" for number, plan in enumerate(plans)]
        command = [EBBTIDE, "run", "--report", report.name, *program, *named]
        subprocess.run(command, check=True, capture_output=True)
        loaders = sorted(json.load(report)["loaders"], key=lambda loader: loader["wait_share"])
    by_name = {loader["name"].split()[0]: loader for loader in loaders}
    return [by_name[f"Case{number}"] for number in range(len(plans))]


def _follow(cases: dict[str, tuple[str, str, str]], launcher: list[str]) -> None:
    pairs = []
    diagnosed = _loaders(launcher, [plan for plan, _, _ in cases.values()])
    for (plan, limit, change), loader in zip(cases.values(), diagnosed, strict=True):
        if loader["limit"] != limit:
            print(f"| {plan} | {loader['advice']} | | | {limit} **missed** |")
        counts = re.findall(r"num_workers=(\d+)", loader["advice"])
        pairs += [plan, f"{plan},{change.format(*counts, loader['workers'])}"]
    seconds = [loader["loop_seconds"] for loader in _loaders(launcher, pairs * ROUNDS)]
    medians = [statistics.median(seconds[at :: len(pairs)]) for at in range(len(pairs))]
    for at, (name, (_, limit, _)) in enumerate(cases.items()):
        before, after = medians[2 * at : 2 * at + 2]
        measure = f"{name}: {pairs[2 * at + 1].rpartition(',')[2]}"
        target = "<= 1.1" if limit == "none" else ">= 1.05"
        row(measure, time_text(after), f"{time_text(before)} before", before / after, target)


def advice() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    heading("Following the advice, on 2 cores", "Times as fast")
    _follow(CASES, [])
    _follow({"Too many threads": THREADS}, [])
    _follow({"One slow rank": SLOW_RANK}, TORCHRUN)


def _watchers_seconds(run: str) -> float:
    """The processor time of the watcher that was forked from the command line `run`."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_watcher = (process / "comm").read_text() == "ebbtide-watch\n"
            if is_watcher and run in (process / "cmdline").read_text():
                times = (path.read_text().split()[0] for path in process.glob("task/*/schedstat"))
                return sum(map(int, times)) / 1e9
    raise LookupError("the job has no watcher")


def measuring() -> None:
    heading("What measuring a loader costs", "Percent")
    program = str(WORKLOADS / "metered_loader.py")
    command = [EBBTIDE, "run", "--report", os.devnull, sys.executable, program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        job.stdout.readline()
        began = _watchers_seconds(program)
        cases, seconds = json.loads(job.stdout.readline())
        watched = _watchers_seconds(program) - began
    for name, (bare, extra) in cases.items():
        row(
            name, f"{time_text(extra)} a batch", f"of {time_text(bare)}", 100 * extra / bare, "<= 1"
        )
    row(
        "The watcher",
        time_text(watched),
        f"in {time_text(seconds)}",
        100 * watched / seconds,
        "<= 1",
    )
