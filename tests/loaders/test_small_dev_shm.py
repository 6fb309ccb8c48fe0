"""The main job: unmodified programs, in a container's 64 MiB /dev/shm."""

import re
import sys

import pytest

from support import EBBTIDE, ROOT, boxed, need_modules, run

SMALL = "64m"
RUN = [EBBTIDE, "run", "--", sys.executable]


def checksum(result):
    return re.search(r"checksum=(\w+)", result.stdout)[1]


@pytest.mark.parametrize(
    ("workload", "modules"),
    [
        ("torch_loader.py img_f32", ["torch"]),
        ("torch_loader.py varlen --start forkserver", ["torch"]),
        ("grain_loader.py img_f32", ["grain"]),
        ("grain_loader.py img_f32 --api loader", ["grain"]),
        ("pool_arrays.py pool", []),
        ("pool_arrays.py executor", []),
    ],
)
def test_same_checksum_as_stock_with_room(workload, modules):
    need_modules(*modules)
    program, *arguments = workload.split()
    command = [ROOT / "benches" / "workloads" / program, *arguments, "--batches=26"]
    stock = run([*boxed(), sys.executable, *command])
    ours = run([*boxed(SMALL), *RUN, *command])
    assert checksum(ours) == checksum(stock)
    assert ours.stderr == ""
