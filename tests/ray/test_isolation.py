"""`ebbtide ray tenants`. No test depends on which side of its bound a measured overhead falls."""

import json
import os
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from planting import only
from support import EBBTIDE, MIB, boxed, python, run, script

PROGRAMS = Path(__file__).with_name("programs")
COMMAND = [EBBTIDE, "ray", "tenants"]
# Ray starts some forty processes, which on a busy machine takes minutes.
SECONDS = 900
# By default workers yield to all else, and on a busy machine they would starve.
ENVIRONMENT = {"RAY_worker_niceness": "0", "RAY_ADDRESS": "", "no_proxy": "*"}

pytestmark = pytest.mark.timeout(SECONDS + 60)


@pytest.fixture
def short_path():
    """Ray puts sockets below it, so pytest's own would be too long."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        yield directory


def tenants(*options, env=None, **keywords):
    environment = ENVIRONMENT | (env or {})
    return run([*boxed(), *COMMAND, *options], check=False, env=environment, **keywords)


def test_every_trial_on_a_local_cluster(short_path):
    options = ["--json", "--batches", "3", "--memory", "100MiB"]
    result = tenants(*options, env={"TMPDIR": short_path}, timeout=SECONDS)
    assert result.returncode in (0, 1), result
    report = json.loads(result.stdout)
    is_slow = report["overhead"] > 1.15
    assert (result.returncode, report["verdict"]) == ((1, "bad") if is_slow else (0, "good"))
    assert ["overhead" in reason for reason in report["reasons"]] == is_slow * [True], report

    trials = {trial["name"]: trial for trial in report["trials"]}
    assert list(trials) == ["solo", "together", "shared", "stock"]
    solo, together = trials["solo"]["runs"], trials["together"]["runs"]
    assert [run["subcluster"] for run in solo + together] == ["a", "a", "b"]
    assert report["overhead"] == max(run["seconds"] for run in together) / solo[0]["seconds"]
    for trial in trials.values():
        placement = trial["placement"]
        assert placement["checked"] >= 6 and placement["misplaced"] == []
        assert placement["incomplete"] is None
    for run_ in [*solo, *together, only(trials["shared"]["runs"], tenant="modest")]:
        assert run_["is_intact"] and run_["hint_bytes"] == 100 * MIB
        assert run_["peak_bytes"] is None and run_["leftover_bytes"] is not None
    # This subcluster has rested for a whole trial.
    assert together[1]["leftover_bytes"] <= 2 * MIB

    ours, stock = (only(trials[name]["runs"], tenant="greedy") for name in ("shared", "stock"))
    assert 64 * MIB < ours["hoarded_bytes"] <= ours["peak_bytes"] <= 2 * 64 * MIB
    assert ours["ray_spilled_bytes"] == 0 and ours["ray_store_bytes"] < 64 * MIB
    assert stock["hoarded_bytes"] == 576 * MIB and stock["peak_bytes"] is None
    assert stock["ray_spilled_bytes"] > 0
    assert not list(Path(short_path).rglob("gcs_server.out"))


def test_a_cluster_without_ebbtide_whose_head_is_mislabelled(tmp_path, short_path):
    (hidden := tmp_path / "hidden").mkdir()
    script(hidden, "raise ModuleNotFoundError('no ebbtide here')", "ebbtide.py")
    environment = ENVIRONMENT | {"RAY_TMPDIR": short_path}
    options = {"prefix": boxed(), "env": environment, "cwd": tmp_path, "timeout": SECONDS}
    output = python(PROGRAMS / "on_a_users_cluster.py", hidden, *COMMAND, **options).stdout
    seen = json.loads(output.splitlines()[-1])

    assert seen["stock"] == [{"b": [{"has_ebbtide": [False]}, {"has_ebbtide": False}]}, True]
    for step, status, texts in [
        ("one subcluster", 125, ["Verdict: unknown", "two subclusters"]),
        ("misplaced", 1, ["Verdict: bad", "of solo.first ran on the head", "leftover"]),
    ]:
        assert seen[step][0] == status and all(text in seen[step][1] for text in texts), seen[step]
    for stage, function in [("prepare", "prepare ("), ("model", "__call__ (")]:
        graphs = tmp_path.glob(f"profiles/solo-first-{stage}-*.svg")
        assert any(function in graph.read_text() for graph in graphs), stage
    status, report = seen["killed"]
    assert (status, report["verdict"]) == (125, "unknown") and "died" in report["reasons"][0]


def test_bad_usage():
    for option, value in [
        ("--address", "ray://head:10001"),
        ("--memory", "50%"),
        ("--memory", "0"),
        ("--batches", "1"),
        ("--profile", os.devnull),
    ]:
        result = tenants(option, value)
        assert result.returncode == 2 and repr(value) in result.stderr, result


def test_no_cluster_or_no_ray_is_no_verdict(tmp_path):
    # Nothing listens in a new box.
    result = tenants("--address", "127.0.0.1:6379")
    assert result.returncode == 125 and "no Ray answers" in result.stdout, result
    script(tmp_path, "raise ModuleNotFoundError('no Ray here')", "ray.py")
    result = tenants(env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 125 and "pip install 'ray[" in result.stderr, result


def test_verdicts():
    from ebbtide.ray import Placement
    from ebbtide.ray._tenants.benchmark.report import Report, Run, Trial

    def trial(name, *runs, incomplete=None):
        known = {"subcluster": "a", "nodes": 2, "ray_store_bytes": None, "ray_spilled_bytes": 0}
        runs = [Run(**{"tenant": "first"} | known | figures) for figures in runs]
        placement = Placement(checked=9, misplaced=[], incomplete=incomplete)
        return Trial(name=name, runs=runs, placement=placement)

    def verdict(*trials, trouble=None):
        report = Report([trial("solo", {"seconds": 10}), *trials], trouble)
        assert f"Verdict: {report.verdict()[0]}" in report.text()
        return report.verdict()[0]

    slow = trial("together", {"seconds": 9}, {"seconds": 11.6})
    assert verdict(trial("together", {"seconds": 11.5}, {"seconds": 9})) == "good"
    assert verdict(slow) == verdict(slow, trouble="a node was lost") == "bad"
    assert verdict(trouble="a node was lost") == "unknown"
    assert verdict(trial("together", {"seconds": 10}, incomplete="cut short")) == "unknown"
    assert verdict(trial("shared", {"is_intact": False})) == "bad"
    assert verdict(trial("shared", {"tenant": "greedy", "peak_bytes": 128 * MIB})) == "good"
    assert verdict(trial("shared", {"tenant": "greedy", "peak_bytes": 129 * MIB})) == "bad"


def test_a_hint_must_fit_a_node_of_each_kind():
    from ebbtide import Error
    from ebbtide.ray._tenants.benchmark.cluster import CPU_NODE, GPU_NODE, Subcluster

    cpu = {"Resources": {"CPU": 1, "memory": CPU_NODE["memory"]}}
    gpu = {"Resources": {"GPU": 1, "memory": GPU_NODE["memory"]}}
    Subcluster("a", [cpu, gpu]).check(2048 * MIB)
    with pytest.raises(Error, match="more than any CPU node of 'a' has: 2048 MiB"):
        Subcluster("a", [cpu, gpu]).check(2049 * MIB)
    with pytest.raises(Error, match="no CPU"):
        Subcluster("a", [gpu]).check(None)


def test_a_node_that_is_slow_to_start_is_tried_again():
    from ebbtide.ray._tenants.benchmark.cluster import add_node

    slow = Exception("The current node timed out during startup.")
    assert add_node(Mock(**{"add_node.side_effect": [slow, slow, "node"]})) == "node"
    for failures in ([slow, slow, slow], [OSError("no room")]):
        with pytest.raises(Exception, match=str(failures[-1])):
            add_node(Mock(**{"add_node.side_effect": [*failures, "node"]}))
