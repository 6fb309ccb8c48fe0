"""What a dataset holds reaches its workers without a copy."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from support import EBBTIDE, MIB, boxed, need_modules, python

PROGRAMS = Path(__file__).with_name("programs")


def compare(program, *arguments, prefix=()):
    ours, *workers = json.loads(python(program, *arguments, prefix=prefix).stdout)
    # A private edit is not in the store, so it has to travel.
    ours["edited"][2] = False
    return ours, workers


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_views_and_lists_reach_a_new_process(method):
    ours, workers = compare(PROGRAMS / "holdings_to_a_process.py", method)
    assert workers == [ours] and ours["slice"][1:] == [False, True]


def test_they_and_tensors_reach_grains_workers():
    need_modules("grain", "torch")
    ours, workers = compare(
        PROGRAMS / "holdings_to_grain.py", prefix=[*boxed("64m"), EBBTIDE, "run"]
    )
    ours["tensor"][2] = True
    for seen in [ours, *workers]:
        seen["list"].pop()
    assert workers == [ours] * 2


def test_threads_that_pickle_a_tensor_for_grain_at_once_make_one_copy():
    need_modules("cloudpickle", "torch")
    assert python(PROGRAMS / "threads_pickle_for_grain.py").stdout == "1\n"


def test_a_stored_tensor_reaches_a_spawned_process():
    need_modules("torch")
    result = python(PROGRAMS / "tensor_to_a_process.py")
    assert result.stdout == f"True {2.0**20 - 24}\n0.0\n"


def test_a_views_plain_pickle_has_its_bytes(store):
    saved = pickle.dumps(store.get(store.put(np.arange(MIB))))
    assert store.stats()["objects"] == 0 and np.array_equal(pickle.loads(saved), np.arange(MIB))
