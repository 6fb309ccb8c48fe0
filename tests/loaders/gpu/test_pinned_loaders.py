"""torch's loaders under `ebbtide run --pin`, with the stand-in driver."""

import json
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, need_modules, python, run

PROGRAMS = Path(__file__).with_name("programs")
HERE = Path(__file__).parent
PATHS = {"PYTHONPATH": f"{HERE}:{PROGRAMS}"}
PINNING = [EBBTIDE, "run", "--pin", "--"]


@pytest.fixture(autouse=True)
def torch():
    need_modules("torch")


def stress(*options):
    small = ["--stand-in", "--batches", "60", "--workers", "2"]
    result = run([*PINNING, sys.executable, HERE / "stress.py", *small, *options])
    assert result.stderr == ""
    return json.loads(result.stdout)


def test_batches_survive_slow_streams_forks_early_drops_gaps_and_trims():
    report = stress("--epochs", "3", "--idle", "2.5")
    assert report["in_place"] == report["sent"] > 120
    assert (report["faults"], report["pinned"]) == ([], 0)


def test_they_do_not_without_fences():
    assert "reused during a copy" in stress("--epochs", "1", "--without", "fences")["faults"]


def test_what_is_pinned_in_place_and_what_is_left_to_torch():
    result = python(PROGRAMS / "what_is_pinned.py", prefix=PINNING, env=PATHS)
    assert result.stderr.count("RuntimeWarning") == 1, result.stderr
    assert "cuMemHostRegister" in result.stderr and "forked child" not in result.stderr


def test_a_batch_that_its_worker_keeps_is_not_written_in_place():
    result = python(PROGRAMS / "cached_batch.py", prefix=PINNING, env=PATHS)
    assert result.stdout == f"{[1] * 6}\n"


def test_nothing_changes_without_the_flag():
    program = """
    import sys, torch, ebbtide
    from loading import gpu, load, pinned
    assert not any(map(pinned, load(num_workers=1, pin_memory=True)))
    assert not gpu.calls and "ebbtide.adapters.torch.pinning" not in sys.modules
    assert not hasattr(torch.utils.data._utils.pin_memory.pin_memory, "__wrapped__")
    """
    python(program, prefix=[EBBTIDE, "run", "--"], env=PATHS | {"EBBTIDE_PIN": "1"})


def test_a_bad_limit_is_refused_before_the_program_starts():
    result = run([*PINNING, "true"], env={"EBBTIDE_PIN_LIMIT": "lots"}, check=False)
    assert result.returncode == 2 and "EBBTIDE_PIN_LIMIT" in result.stderr
