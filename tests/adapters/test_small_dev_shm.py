"""The main job: unmodified programs, in a container's 64 MiB /dev/shm."""

import re
import sys

import pytest

from support import EBBTIDE, ROOT, boxed, need_modules, run, script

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


def test_four_workers_two_epochs_and_a_shared_model(tmp_path):
    need_modules("torch")
    program = script(
        tmp_path,
        """
        import os

        import torch
        from torch.utils.data import DataLoader

        torch.set_num_threads(1)
        samples = torch.arange(96.0).reshape(-1, 1).expand(-1, 1 << 20)
        loader, serial = DataLoader(samples, 8, num_workers=4), DataLoader(samples, 8)
        for epoch in range(2):
            print(sum(torch.equal(a, b) for a, b in zip(loader, serial, strict=True)))

        vars(os).pop("memfd_create", None)  # As in conda's Python.
        weights = torch.zeros(32 << 20).share_memory_()
        child = torch.multiprocessing.get_context("fork").Process(target=weights.add_, args=(1,))
        child.start()
        child.join()
        print(weights.min().item())
        """,
    )
    assert run([*boxed(SMALL), *RUN, program]).stdout.split() == ["12", "12", "1.0"]
