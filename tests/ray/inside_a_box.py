"""Runs tests of inside/, which share one cluster, in a box with no network but loopback.

To run a few: TEST_IS_BOXED=1 scripts/boxed .venv/bin/python -m pytest tests/ray/inside -k NAME
"""

import sys
from pathlib import Path

from planting import INSIDE
from support import ROOT, boxed, need_modules, run

DIRECTORY = Path(__file__).with_name("inside")
DATA_TESTS = sorted(DIRECTORY.glob("test_ray_data*.py"))


def run_inside(*arguments):
    need_modules("ray", "grpc", "aiohttp_cors", "pandas", "pyarrow", "torch")
    # A test that hangs must fail, with its traceback, before the whole box is ended.
    options = ["-q", "-p", "no:cacheprovider", "--timeout=600"]
    command = [*boxed(), sys.executable, "-m", "pytest", *options, *arguments]
    assert " passed" in run(command, env={INSIDE: "1"}, cwd=ROOT, timeout=890).stdout
