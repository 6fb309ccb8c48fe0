"""The short form of the soak of outages: each kind once, on each kind of store."""

import json
import sys

import pytest

from support import ROOT, boxed, need_modules, run

PIPELINES = {
    "private": ["grain-spawn", "pool-spawn", "executor-fork"],
    "private-spilling": ["torch-spawn", "pool-fork", "queue-spawn"],
    "served": ["joblib-spawn", "executor-spawn", "queue-fork"],
    "served-spilling": ["torch-fork", "grain-spawn", "pool-spawn"],
}


@pytest.mark.parametrize("store", PIPELINES)
def test_a_job_loses_nothing_and_gets_a_store_again(tmp_path, store):
    need_modules("torch", "grain", "joblib")
    options = ["--seed=1", "--rounds=1", f"--directory={tmp_path}", f"--stores={store}"]
    soak = [sys.executable, "-m", "soak.outages", *options, "--pipelines", *PIPELINES[store]]
    figures = json.loads(run([*boxed("64m"), *soak], cwd=ROOT / "tests", timeout=840).stdout)
    assert figures["stop"] == figures["kill"] == 1
    assert 0 < figures["carried"] < figures["batches"]
