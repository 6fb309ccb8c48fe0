"""A worker keeps the heap that it churns, and gives it back when it rests."""

import json
import platform
from pathlib import Path

import pytest

from support import EBBTIDE, MIB, need, python

PROGRAMS = Path(__file__).with_name("programs")


def measure(where, rest_seconds, **environment):
    need(platform.libc_ver()[0] == "glibc", "glibc")
    program, prefix = PROGRAMS / "worker_heap.py", [EBBTIDE, "run"]
    return json.loads(python(program, where, rest_seconds, prefix=prefix, env=environment).stdout)


@pytest.mark.parametrize("where", ["main", "thread", "lasting thread"])
def test_the_heap_fits_the_churn_and_then_goes_back(where):
    faults_per_batch, busy_bytes, resting_bytes = measure(where, 15)
    assert faults_per_batch < 500
    assert 70 * MIB < busy_bytes < 200 * MIB
    assert resting_bytes < 8 * MIB


@pytest.mark.parametrize(
    "setting", [{"MALLOC_TRIM_THRESHOLD_": "131072"}, {"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}]
)
def test_a_users_own_malloc_settings_are_left_alone(setting):
    faults_per_batch, _, _ = measure("main", 0, **setting)
    assert faults_per_batch > 5000
