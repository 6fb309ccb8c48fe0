"""Switching the adapters on, and what they do where they cannot work."""

import sys
from pathlib import Path

import pytest

from support import EBBTIDE, boxed, need_modules, python, run, script

PROGRAMS = Path(__file__).with_name("programs")
LOAD = """
def load():
    samples = torch.arange(64.0).reshape(-1, 1).expand(-1, 1 << 16)
    loader = torch.utils.data.DataLoader(samples, 16, num_workers=1, multiprocessing_context=METHOD)
    print(all(torch.equal(a, b) for a, b in zip(loader, samples.split(16), strict=True)))
"""
POOL = """
import multiprocessing, numpy as np
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(type(pool.apply(np.ones, (1 << 20,)).base).__module__)
"""


@pytest.mark.parametrize(
    ("steps", "method"),
    [("ebbtide.install(); import torch", "fork"), ("import torch; ebbtide.install()", "spawn")],
)
def test_install_before_or_after_importing_torch(tmp_path, steps, method):
    need_modules("torch")
    main = f"if __name__ == '__main__':\n    {steps}; ebbtide.install(); load()"
    program = script(tmp_path, f"import ebbtide\nMETHOD = {method!r}\n{LOAD}\n{main}")
    result = run([*boxed("1m"), sys.executable, program])
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_an_unreachable_store_is_replaced_by_a_local_one(tmp_path):
    elsewhere = {"EBBTIDE_SOCKET": str(tmp_path / "on another node.sock")}
    result = run([EBBTIDE, "run", sys.executable, "-c", POOL], env=elsewhere)
    assert result.stdout == "ebbtide._native\n"
    assert result.stderr.count("using a private store") == 1


def test_a_job_that_spans_machines_gets_a_store_on_each():
    result = run([EBBTIDE, "run", *boxed(), sys.executable, "-c", POOL])
    assert result.stdout == "ebbtide._native\n"


@pytest.mark.parametrize("framework", ["torch", "grain", "joblib"])
def test_a_version_whose_hooks_have_moved_runs_as_usual(tmp_path, framework):
    (tmp_path / framework).mkdir()
    (tmp_path / framework / "__init__.py").write_text("answer = 42")
    program = (
        f"import {framework}; print({framework}.answer, type({framework}.__loader__).__name__)"
    )
    result = run([EBBTIDE, "run", sys.executable, "-c", program], cwd=tmp_path)
    assert result.stdout == "42 SourceFileLoader\n"
    assert result.stderr.count(f"this version of {framework} is not supported") == 1


def test_real_torch_with_a_hook_missing_keeps_its_own_transport(tmp_path):
    need_modules("torch")
    program = """
        import ebbtide, torch
        from torch.utils.data._utils import collate

        del collate.collate_tensor_fn
        ebbtide.install()
        loader = torch.utils.data.DataLoader(torch.ones(8, 1 << 16), 4, num_workers=2)
        print([batch.is_shared() for batch in loader])
        """
    result = run([sys.executable, script(tmp_path, program)])
    assert result.stdout == "[True, True]\n"
    assert result.stderr.count("is not supported") == 1


def test_grains_prefetch_metric_keeps_its_values_at_a_fraction_of_the_cost():
    need_modules("grain")
    stock, ours = (
        python(PROGRAMS / "grains_prefetch_metric.py", prefix=way).stdout.split()
        for way in ([], [EBBTIDE, "run"])
    )
    assert ours[1:] == stock[1:] and len(ours) == 351
    assert int(ours[0]) < int(stock[0]) / 20
