"""The main job: unmodified programs, in a container's 64 MiB /dev/shm."""

import json
import re
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, ROOT, boxed, need, need_modules, run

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


WITH_STRATEGY = """
import runpy, sys, torch.multiprocessing
torch.multiprocessing.set_sharing_strategy(sys.argv.pop())
runpy.run_module("photo_epochs", run_name="__main__")
"""


@pytest.mark.parametrize("releases", ["newest", "oldest"])
def test_the_image_folder_recipe_is_carried_under_either_strategy(releases, tmp_path):
    need_modules("torchvision")
    paths = [ROOT / "benches" / "workloads"]
    if releases == "oldest":
        paths.append(Path(sys.prefix) / "oldest")
        need(paths[-1].exists(), "the oldest releases, which `make test-loaders` installs")
    environment = {"PYTHONPATH": ":".join(map(str, paths))}
    job = [sys.executable, "-c", WITH_STRATEGY, "--photos=256", "--epochs=2"]
    stock = run([*boxed(), *job, "file_descriptor"], env=environment)
    for strategy in ("file_descriptor", "file_system"):
        report = tmp_path / f"{strategy}.json"
        command = [*boxed(SMALL), EBBTIDE, "run", "--report", report, "--", *job, strategy]
        assert checksum(run(command, env=environment)) == checksum(stock)
        figures = json.loads(report.read_text())
        assert figures["carried_bytes"] >= 2 * 256 * 3 * 224 * 224
        assert figures["bypassed"] == []
