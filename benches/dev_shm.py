"""What `run --shm` costs, beside the same program on a real tmpfs."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import heading, row, time_text

EBBTIDE = Path(sys.executable).with_name("ebbtide")
RATIOS = {
    "cold": ("Make, map and fill 64 MiB", "<= 1.03"),
    "warm": ("Write 64 MiB that are mapped", "<= 1.03"),
    "open": ("`open` and `close` of another path", "<= 1.03"),
    "missing": ("`open` of a missing path", "<= 1.03"),
    "stat": ("`stat` of another path", "<= 1.03"),
    "write": ("`pwrite` of 4 KiB to another file", "<= 1.03"),
    "create": ("Make and remove an empty file", ""),
}


def _pairs(program: Path, measure: str) -> list[tuple[float, float]]:
    """Seconds with the library and without."""
    lines = subprocess.check_output([EBBTIDE, "run", "--shm", "--", program, measure]).splitlines()
    return [(float(ours), float(peer)) for ours, peer in map(bytes.split, lines)]


def _texts(pairs: list[tuple[float, float]]) -> list[str]:
    return [time_text(statistics.median(times)) for times in zip(*pairs, strict=True)]


def shm() -> None:
    with tempfile.TemporaryDirectory() as build:
        program = Path(build, "dev_shm")
        subprocess.run(["cc", "-O2", Path(__file__).with_suffix(".c"), "-o", program], check=True)

        heading("Under `run --shm`, against a real tmpfs without it", "Ratio")
        for measure, (title, target) in RATIOS.items():
            pairs = _pairs(program, measure)
            ratio = statistics.median(ours / peer for ours, peer in pairs)
            row(title, *_texts(pairs), ratio, target)
        heading("Starting a process under `run --shm`", "ms later")
        pairs = _pairs(program, "start")
        later = statistics.median(ours - peer for ours, peer in pairs)
        row("`/bin/true`", *_texts(pairs), later * 1e3, "<= 1")
