"""P7: a program that fits in its limits without ebbtide fits in them with it."""

from pathlib import Path

import pytest

from support import EBBTIDE, python

PROGRAMS = Path(__file__).with_name("programs")
RUN = [EBBTIDE, "run", "--"]


@pytest.mark.parametrize("way", ["Pool", "SimpleQueue", "Queue"])
def test_a_pipe_still_holds_a_fast_sender_back(way):
    assert 16 <= int(python(PROGRAMS / "fast_sender.py", way, prefix=RUN).stdout) <= 96


@pytest.mark.parametrize("when", ["before", "after"])
def test_address_space_is_taken_only_while_it_is_needed(when):
    environment = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    result = python(PROGRAMS / "address_limit.py", when, prefix=RUN, env=environment)
    assert result.stdout == "1400\n"
