"""P7: a program that fits in its limits without ebbtide fits in them with it."""

from pathlib import Path

import pytest

import ebbtide
from support import EBBTIDE, KIB, MIB, keeper_of, kernel_bytes, python

PROGRAMS = Path(__file__).with_name("programs")
RUN = [EBBTIDE, "run", "--"]


@pytest.mark.parametrize("way", ["Pool", "SimpleQueue", "Queue"])
@pytest.mark.parametrize(("array_mib", "most_mib"), [(16, 96), (3, 27)])
def test_a_pipe_still_holds_a_fast_sender_back(way, array_mib, most_mib):
    result = python(PROGRAMS / "fast_sender.py", way, str(array_mib), prefix=RUN)
    assert array_mib <= int(result.stdout) <= most_mib


@pytest.mark.parametrize("way", ["imap", "imap_unordered", "executor"])
def test_results_pile_up_no_faster_than_through_a_pipe(way):
    assert 8 <= int(python(PROGRAMS / "slow_reader.py", way, prefix=RUN).stdout) <= 256


@pytest.mark.parametrize("way", ["imap", "executor"])
def test_results_that_nobody_reads_yet_all_arrive(way):
    assert int(python(PROGRAMS / "slow_reader.py", way, "late", prefix=RUN).stdout) >= 128


@pytest.mark.parametrize("when", ["before", "after"])
def test_address_space_is_taken_only_while_it_is_needed(when):
    environment = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    result = python(PROGRAMS / "address_limit.py", when, prefix=RUN, env=environment)
    assert result.stdout == "1400\n"


def test_sizes_that_creep_up_leave_no_trail_of_blocks(store):
    keeper, peak = keeper_of(store), 0
    for step in range(64):
        store.put(bytes(8 * MIB + step * 8 * KIB))
        peak = max(peak, kernel_bytes(keeper))
    assert peak < 20 * MIB


def test_a_growing_object_still_gets_the_last_of_the_room():
    with ebbtide.connect(limit="64MiB") as store:
        store.put(bytes(60 * MIB))
        assert len(store.get(store.put(bytes(63 * MIB), timeout=0))) == 63 * MIB
        assert store.stats()["refusals"] == 0
