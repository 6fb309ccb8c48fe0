"""Running a job for its report."""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from support import EBBTIDE, ROOT, run

PROGRAMS = Path(__file__).with_name("programs")
PLANTED = [sys.executable, ROOT / "benches" / "workloads" / "planted.py"]


@dataclasses.dataclass
class Job:
    status: int
    stdout: str
    said: str
    report: dict

    def loader(self, name, rank=0):
        loaders = [it for it in self.report["loaders"] if it["name"].startswith(f"{name} at ")]
        (loader,) = (it for it in loaders if it["rank"] == rank)
        return loader

    def own_figures(self, name, rank=0):
        """What the planted program measured itself."""
        lines = map(json.loads, self.stdout.splitlines())
        return next(line for line in lines if (line["name"], line["rank"]) == (name, rank))


def diagnose(*command, flags=("--summary",), prefix=(), **options):
    with tempfile.NamedTemporaryFile("r") as report:
        run_job = [EBBTIDE, "run", *flags, "--report", report.name, "--"]
        result = run([*prefix, *run_job, *command], start_new_session=True, **options)
        return Job(result.returncode, result.stdout, result.stderr, json.load(report))
