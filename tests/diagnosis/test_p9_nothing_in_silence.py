"""P9: what misses the store is counted with its reason, however the job ends."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from diagnosing import PLANTED, PROGRAMS, diagnose
from support import (
    EBBTIDE,
    MIB,
    PATIENCE,
    boxed,
    eventually,
    need_modules,
    processes_with,
    run,
    started,
)

ROUTES = [sys.executable, PROGRAMS / "routes.py"]
WARNING = "have missed the store"


def test_each_route_is_counted_by_its_reason():
    need_modules("torch", "joblib")
    job = diagnose(
        *ROUTES, "queue=6", "pipe=5", "segment=4", "tensor=3", "shared_tensor=2", "memmap=1"
    )
    assert job.report["batches"] == 6
    assert job.report["carried_bytes"] == pytest.approx(6 * MIB, rel=0.01)
    reasons = ["Pipe", "shared_memory", "no loader", "already", "joblib"]
    for count, words, route in zip(range(5, 0, -1), reasons, job.report["bypassed"], strict=True):
        assert words in route["reason"] and route["batches"] == count
        assert route["bytes"] == pytest.approx(count * MIB, rel=0.01)
        assert f"{count} MiB missed the store: {route['reason']}" in job.said
    assert job.said.count(WARNING) == 1


def test_joblibs_arguments_are_counted_whatever_their_dtype():
    need_modules("joblib")
    [route] = diagnose(*ROUTES, "dates=1").report["bypassed"]
    assert "joblib" in route["reason"] and route["bytes"] == MIB


@pytest.mark.parametrize(
    ("routes", "warnings"), [("queue=8 pipe=1", 1), ("queue=10 pipe=1", 0), ("queue=1 small=2", 0)]
)
def test_one_warning_comes_when_over_a_tenth_misses(routes, warnings):
    said = run([EBBTIDE, "run", *ROUTES, *routes.split()]).stderr
    assert said.count(WARNING) == said.count("\n") == warnings


def test_a_job_that_we_did_nothing_for_is_not_praised():
    job = diagnose(sys.executable, "-c", "pass")
    assert job.said.startswith("ebbtide: carried nothing") and job.said.count("\n") == 1
    assert job.report["warm_share"] is None


def test_an_adapter_that_patched_only_a_part_says_so():
    need_modules("torch")
    source = """if True:
        import sys, _ebbtide_hooks
        sys.meta_path.remove(_ebbtide_hooks._Finder)
        import ebbtide, torch
        del torch.utils.data._utils.fetch._IterableDatasetFetcher
        ebbtide.install()
        list(torch.utils.data.DataLoader(torch.ones(8, 1 << 16), 4, num_workers=1))
    """
    job = diagnose(sys.executable, "-c", source, flags=())
    (notice,) = job.report["notices"]
    assert "partly adapted: its loaders are not measured" in notice and job.said.count(notice) == 1
    assert (job.report["batches"], job.report["loaders"]) == (2, [])


@pytest.mark.parametrize(("ending", "status"), [("raise", 1), ("kill", -signal.SIGKILL)])
def test_a_job_that_fails_or_is_killed_whole_keeps_its_figures(ending, status):
    need_modules("torch")
    job = diagnose(*PLANTED, f"Cut:workers=2,sample_sleep=0.01,ending={ending}", check=False)
    loader = job.loader("Cut")
    assert job.status == status and job.report["has_ended"] and job.report["oom_kills"] == []
    assert job.report["batches"] >= loader["batches"] == 10
    assert loader["worker_seconds"]["loading"] >= 40 * 0.01
    assert "for 10 batches" in job.said


def test_a_container_that_is_killed_leaves_a_report_that_says_it_is_partial(tmp_path):
    report = tmp_path / "report.json"
    with started([*boxed(), EBBTIDE, "run", "--report", report, *ROUTES, "queue=1", "pause=1"]):
        assert eventually(
            lambda: report.exists() and '"batches": 1' in report.read_text(), PATIENCE
        )
    assert json.loads(report.read_text())["has_ended"] is False


def test_a_watcher_that_is_stopped_holds_no_job_up():
    marker = f"watcher-{os.getpid()}"
    with started(
        [EBBTIDE, "run", *ROUTES, "pause=1", "queue=2", "forks=10"], env={"MARKER": marker}
    ) as job:
        watcher = eventually(lambda: watcher_with(marker), PATIENCE)
        os.kill(watcher, signal.SIGSTOP)
        try:
            print(file=job.stdin, flush=True)
            assert job.wait(PATIENCE) == 0
        finally:
            os.kill(watcher, signal.SIGCONT)


def watcher_with(marker):
    for pid in processes_with(marker):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text() == "ebbtide-watch\n":
                return pid


@pytest.mark.parametrize("flag", ["--report", "--trace"])
def test_a_file_that_cannot_be_written_starts_nothing(tmp_path, flag):
    result = run([EBBTIDE, "run", flag, tmp_path / "no" / "file", "echo", "ran"], check=False)
    assert (result.returncode, result.stdout) == (2, "") and "no/file" in result.stderr


def test_the_report_can_go_down_a_pipe_and_a_full_disk_is_reported():
    job = [sys.executable, "-c", "pass"]
    assert json.loads(run([EBBTIDE, "run", "--report", "/dev/stdout", *job]).stdout)["has_ended"]
    said = run([EBBTIDE, "run", "--report", "/dev/full", *job]).stderr
    assert "cannot write the report: No space" in said
