"""A child that cannot be parted from its parent's writable memory never gets to write it."""

import signal
from pathlib import Path

from support import python

PROGRAMS = Path(__file__).with_name("programs")


def test_it_ends_and_says_why():
    result = python(PROGRAMS / "fork_without_memory.py", env={"OPENBLAS_NUM_THREADS": "1"})
    assert result.stdout == f"{-signal.SIGABRT} 1\n"
    assert "this forked process ends" in result.stderr
