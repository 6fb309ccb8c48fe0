"""torch's storages, which can move, and a trainer's own heap."""

import functools
from pathlib import Path

import pytest

from support import EBBTIDE, boxed, need_modules, python

PROGRAMS = Path(__file__).with_name("programs")
RUN = [EBBTIDE, "run", "--"]


def test_a_storage_may_move_during_a_put_but_not_once_it_is_shared():
    need_modules("torch")
    assert python(PROGRAMS / "storage_moves.py", prefix=RUN).stdout == "True 400\n"


def test_a_spawned_trainers_threads_get_their_own_arenas():
    need_modules("grain")
    counts = python(PROGRAMS / "spawned_trainer.py", prefix=RUN).stdout.split()
    assert [int(count) >= 8 for count in counts] == [True, True]


SHARING = [
    "thousands_need_few_descriptors",
    "they_stay_shared_wherever_they_go",
    "a_kept_one_does_not_hold_the_others",
    "a_third_holder_keeps_its_bytes",
    "names_give_way_in_a_full_dev_shm",
]


@functools.cache
def shared_on_queues():
    return python(PROGRAMS / "shared_on_queues.py", *SHARING, prefix=[*boxed("64m"), *RUN])


@pytest.mark.parametrize("name", SHARING)
def test_tensors_on_pools_and_queues(name):
    need_modules("torch")
    finished = shared_on_queues()
    assert f"{name} 0" in finished.stdout.splitlines(), finished.stderr
