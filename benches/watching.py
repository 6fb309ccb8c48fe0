"""What looking at memory costs: one scan, and a `top` that stays open."""

import contextlib
import os
import re
import resource
import signal
import statistics
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from harness import heading, row, time_text

ROOT = Path(__file__).resolve().parent.parent
STATIC = str(ROOT / "dist" / "ebbtide")
INSTALLED = str(Path(sys.executable).with_name("ebbtide"))
PROCESSES = 500
SCAN_ROUNDS = 11
LOADER_ROUNDS = int(os.environ.get("ROUNDS", 40))
SPELL_SECONDS = 2.0

FORKED_PYTHONS = f"""
import mmap, os, sys, numpy
shared = mmap.mmap(-1, 1 << 20)
for _ in range({PROCESSES - 1}):
    if not os.fork():
        shared[0] = 1
        break
else:
    print(flush=True)
sys.stdin.read(); os._exit(0)
"""
CROWDS = {
    "idle `cat`s": [
        "bash",
        "-c",
        f"for _ in $(seq {PROCESSES}); do cat <&0 >/dev/null & done; echo; wait",
    ],
    "Pythons with NumPy and a shared mapping": [sys.executable, "-c", FORKED_PYTHONS],
}

ENDLESS_LOADER = """
import itertools, time, torch

class Images(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.full((3, 224, 224), float(index)) for index in itertools.count())

for _ in torch.utils.data.DataLoader(Images(), batch_size=32, num_workers=2):
    print(time.monotonic(), flush=True)
"""


def _cost(*commands: list[str]) -> tuple[float, float]:
    """Elapsed time and processor time."""
    spent = lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])  # noqa: E731
    started, before = time.perf_counter(), spent()
    for command in commands:
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started, spent() - before


def scan() -> None:
    heading(
        f"`explain` of {PROCESSES} processes, against `ps aux` and `cat` of each rollup", "Ratio"
    )
    for name, crowd in CROWDS.items():
        with subprocess.Popen(crowd, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as leader:
            assert leader.stdout and leader.stdout.readline()
            time.sleep(1)
            rollups = [str(path) for path in Path("/proc").glob("[0-9]*/smaps_rollup")]
            assert len(rollups) >= PROCESSES
            ways = [[[STATIC, "explain"]], [["ps", "aux"], ["cat", *rollups]]]
            rounds = [[_cost(*way) for way in ways] for _ in range(SCAN_ROUNDS)]
        for field, measure in enumerate(["elapsed", "processor time"]):
            ours, peer = (statistics.median(run[way][field] for run in rounds) for way in (0, 1))
            row(f"{name}, {measure}", time_text(ours), time_text(peer), ours / peer, "<= 1")
        time.sleep(1)


@contextlib.contextmanager
def _open_top() -> Iterator[subprocess.Popen[bytes]]:
    """On a terminal, at its costliest page."""
    master, slave = os.openpty()
    termios.tcsetwinsize(slave, (50, 160))

    def drain() -> None:
        while os.read(master, 1 << 16):
            pass

    threading.Thread(target=drain, daemon=True).start()
    with subprocess.Popen([STATIC, "top"], stdin=slave, stdout=slave) as top:
        time.sleep(1)
        os.write(master, b"3")
        yield top
        top.kill()


def top() -> None:
    """One loader runs throughout, and `top` is stopped and continued, so both meet the same drift.

    A scan that falls due while `top` is stopped runs once it continues, so this errs against it.
    """
    heading("A torch loader under `ebbtide run`, with `top` open and without", "% slower")
    command = [INSTALLED, "run", "--", sys.executable, "-c", ENDLESS_LOADER]
    log = os.memfd_create("batches")
    spells = []
    with subprocess.Popen(command, stdout=log, start_new_session=True) as loader:
        while os.fstat(log).st_size < 2000:
            assert loader.poll() is None
            time.sleep(0.1)
        with _open_top() as watcher:
            busy_ns = lambda: int(Path(f"/proc/{watcher.pid}/schedstat").read_text().split()[0])  # noqa: E731
            busy_before = busy_ns()
            for is_open in [True, False, False, True] * (LOADER_ROUNDS // 2):
                watcher.send_signal(signal.SIGCONT if is_open else signal.SIGSTOP)
                started = time.monotonic()
                time.sleep(SPELL_SECONDS)
                spells.append((is_open, started, time.monotonic()))
            busy_seconds = (busy_ns() - busy_before) / 1e9
        os.killpg(loader.pid, signal.SIGKILL)
    times = [float(text) for text in re.findall(rb".+", os.pread(log, 1 << 30, 0))]
    rates: dict[bool, list[float]] = {True: [], False: []}
    for is_open, start, end in spells:
        rates[is_open].append(sum(start <= at < end for at in times) / (end - start))
    watched, alone = statistics.mean(rates[True]), statistics.mean(rates[False])
    losses = [100 * (off - on) / alone for on, off in zip(rates[True], rates[False], strict=True)]
    error = statistics.stdev(losses) / len(losses) ** 0.5
    measure = f"Batches a second (standard error {error:.1f}%)"
    row(measure, f"{watched:.1f}", f"{alone:.1f}", statistics.mean(losses), "<= 2")
    share = busy_seconds / (len(losses) * SPELL_SECONDS * len(os.sched_getaffinity(0)))
    row("`top`'s share of the processors", time_text(busy_seconds), "", 100 * share, "<= 2")
