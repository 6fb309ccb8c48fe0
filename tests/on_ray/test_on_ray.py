"""Runs the tests of inside/, which share one cluster, in a box with no network but loopback.

To run a few: TEST_IS_BOXED=1 scripts/boxed .venv/bin/python -m pytest tests/on_ray/inside -k NAME
"""

import sys
from pathlib import Path

import pytest

from planting import INSIDE
from support import ROOT, boxed, need_modules, run


@pytest.mark.timeout(600)
def test_on_a_local_cluster():
    need_modules("ray", "grpc", "aiohttp_cors", "pandas", "pyarrow", "torch")
    inside = Path(__file__).with_name("inside")
    command = [*boxed(), sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", inside]
    assert " passed" in run(command, env={INSIDE: "1"}, cwd=ROOT, timeout=590).stdout
