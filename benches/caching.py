"""`ebbtide.cached`, beside no cache and beside others."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import heading, meminfo_bytes, row, size_text

WORKLOADS = Path(__file__).with_name("workloads")
ROUNDS = int(os.environ.get("ROUNDS", 3))
STOCK = [sys.executable]
RUN = [str(Path(sys.executable).with_name("ebbtide")), "run", "--", sys.executable]
DECODED_BYTES = 768 * 500 * 375 * 3

Figures = dict[str, float]


def once(command: list[str]) -> tuple[set[str], Figures]:
    """The checksums and the figures that it prints, and the peak of the machine's shared memory."""
    # The store of the run before outlasts its job by a moment.
    time.sleep(2)
    baseline = peak = meminfo_bytes("Shmem")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            peak = max(peak, meminfo_bytes("Shmem"))
            time.sleep(0.05)
        output = process.communicate()[0]
    assert process.returncode == 0, f"{command} failed"
    figures = {name: float(n) for name, n in re.findall(r"([\w/]+)=(\d+\.\d+)", output)}
    return {*re.findall(r"checksum=(\w+)", output)}, figures | {"shared_bytes": peak - baseline}


class Race:
    """Commands that take turns, and must all give one checksum."""

    def __init__(self, rounds: int = ROUNDS, **commands: list[str]) -> None:
        runs = [{way: once(command) for way, command in commands.items()} for _ in range(rounds)]
        checksums = set().union(*(sums for turn in runs for sums, _ in turn.values()))
        assert len(checksums) == 1, f"the results differ: {checksums}"
        self._rounds = [{way: figures for way, (_, figures) in turn.items()} for turn in runs]

    def median(self, way: str, figure: str) -> float:
        return statistics.median(turn[way][figure] for turn in self._rounds)

    def row(self, measure: str, peer: str, target: str, figure: str = "batches/s") -> None:
        ratios = (turn["cached"][figure] / turn[peer][figure] for turn in self._rounds)
        ours, theirs = (f"{self.median(way, figure):.1f}" for way in ("cached", peer))
        row(measure, ours, f"{peer} {theirs}", statistics.median(ratios), target)


def photos(folder: str, loader: str, *options: str) -> list[str]:
    return [str(WORKLOADS / "photo_epochs.py"), "--folder", folder, "--loader", loader, *options]


def on_disk() -> tempfile.TemporaryDirectory[str]:
    """/tmp may be memory."""
    return tempfile.TemporaryDirectory(dir="/var/tmp")


def cached_photos() -> None:
    heading("Cached photos, in batches a second", "Times")
    with on_disk() as folder:
        race = Race(
            stock=STOCK + photos(folder, "plain"),
            uncached=RUN + photos(folder, "plain"),
            cached=RUN + photos(folder, "cached"),
            preloaded=RUN + photos(folder, "preloaded"),
        )
    race.row("From the second epoch", "stock", ">= 2")
    race.row("The same", "preloaded", ">= 0.85")
    race.row("The first epoch", "uncached", ">= 0.9", "first_epoch")


def cached_half() -> None:
    heading("Room for half of the photos, which are read from the disk", "Times, or share")
    with on_disk() as folder:
        race = Race(
            uncached=RUN + photos(folder, "plain", "--cold"),
            cached=RUN + photos(folder, "cached", "--cold", f"--limit={DECODED_BYTES // 2}"),
        )
    race.row("Batches a second, from the second epoch", "uncached", ">= 1")
    race.row("In the first epoch", "uncached", ">= 0.9", "first_epoch")
    row("Hits", "", "", race.median("cached", "later_hits"), ">= 0.45")


def cached_ranks() -> None:
    heading("The shared memory of ranks with one cache", "Times")
    torchrun = [*RUN, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node"]
    with on_disk() as folder:
        job = photos(folder, "cached", "--name=photos", "--epochs=2")
        race = Race(1, one=[*torchrun, "1", *job], four=[*torchrun, "4", *job])
    one, four = (race.median(way, "shared_bytes") for way in ("one", "four"))
    # Each rank also has its own batches under way.
    row("Four ranks", size_text(four), f"one rank {size_text(one)}", four / one, "<= 1.3")


def cached_large() -> None:
    heading("12-megapixel photos, cached after a resize, in batches a second", "Times")
    with on_disk() as folder:
        options = "--large", "--photos=256", "--epochs=2"
        race = Race(
            1,
            stock=STOCK + photos(folder, "plain", *options),
            cached=RUN + photos(folder, "cached", *options),
        )
    race.row("From the second epoch", "stock", ">= 10")


def cached_volumes() -> None:
    heading("Compressed volumes, in batches a second", "Times")
    job = [*RUN, str(WORKLOADS / "volume_epochs.py")]
    race = Race(cached=[*job, "ebbtide"], MONAI=[*job, "monai"], stocaching=[*job, "stocaching"])
    race.row("From the second epoch", "MONAI", ">= 0.97")
    race.row("The same", "stocaching", ">= 0.97")
