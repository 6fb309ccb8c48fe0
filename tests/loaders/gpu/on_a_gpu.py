"""The checks that need a real GPU. `make gpu` runs them, and `make test` does not collect them."""

import json
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, boxed, python, run

PROGRAMS = Path(__file__).with_name("programs")
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module", autouse=True)
def gpu():
    has_gpu = python("import torch; assert torch.cuda.is_available()", check=False).returncode == 0
    if not has_gpu:
        pytest.fail("needs an NVIDIA GPU, and a torch that can use it")


def stress(*options):
    program = Path(__file__).with_name("stress.py")
    result = run([EBBTIDE, "run", "--pin", "--", sys.executable, program, *options], timeout=800)
    return json.loads(result.stdout)


def test_every_checksum_on_the_device_is_right():
    report = stress()
    assert report["in_place"] == report["sent"] > 5000
    assert (report["faults"], report["pinned"]) == ([], 0)


def test_some_are_wrong_without_fences():
    assert stress("--without", "fences", "--epochs", "3")["faults"]


def test_get_is_pinned_and_a_graph_can_be_captured_meanwhile():
    python(PROGRAMS / "pinned_get.py")


def test_nccl_works_in_a_small_dev_shm():
    count = int(python("import torch; print(torch.cuda.device_count())").stdout)
    if count < 2:
        pytest.skip("NCCL uses /dev/shm only between two GPUs")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--nproc-per-node={count}",
    ]
    job = [EBBTIDE, "run", "--shm", "--", sys.executable, *launcher, PROGRAMS / "all_reduce.py"]
    through_shm = {"NCCL_P2P_DISABLE": "1", "NCCL_CUMEM_HOST_ENABLE": "0", "NCCL_DEBUG": "INFO"}
    assert "via SHM" in run([*boxed("64m"), *job], env=through_shm).stdout
