"""`ebbtide run --summary`."""

import re
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, boxed, run

PROGRAMS = Path(__file__).with_name("programs")


def summary(mode, *options, prefix=(), **more):
    command = [EBBTIDE, "run", "--summary", *options, sys.executable, "-W", "ignore"]
    result = run([*prefix, *command, PROGRAMS / "forty_batches.py", mode], check=False, **more)
    assert result.returncode == (3 if mode == "die" else 0), result.stderr
    return result.stderr.splitlines()


@pytest.mark.parametrize(
    ("mode", "in_container"), [("drop", False), ("die", False), ("drop", True)]
)
def test_it_tells_what_was_carried(mode, in_container):
    carried, memory = summary(mode, prefix=boxed() if in_container else ())
    assert carried == "ebbtide: carried 40 batches, 40 MiB"
    peak, warm = re.fullmatch(r"ebbtide: peak memory (.+) MiB; (\d+)% served warm", memory).groups()
    assert 1 <= float(peak) < 10 and 75 <= int(warm) < 100


def test_a_fallback_is_given_once_with_its_count_and_reason():
    carried, _, fallback = summary("keep", "--limit", "16MiB")
    counts = [int(re.search(r"(\d+) batches", line)[1]) for line in (carried, fallback)]
    assert sum(counts) == 40 and min(counts) > 10
    assert "took the pipe" in fallback and "limit (16 MiB)" in fallback


def test_a_shared_stores_figures_are_left_out(served):
    lines = summary("drop", env={"EBBTIDE_SOCKET": str(served)})
    assert lines == ["ebbtide: carried 40 batches, 40 MiB"]


def test_a_reason_stays_text():
    _, fallback = summary("drop", env={"EBBTIDE_SOCKET": "/missing/\x1b[2J"})
    assert fallback.startswith("ebbtide: using a private store") and fallback.isprintable()
