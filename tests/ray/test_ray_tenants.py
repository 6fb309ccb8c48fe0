"""`run_tenants` and `verify_placement`."""

import functools
import importlib
import os
import shutil
import signal
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.util.state import list_tasks

import ebbtide
import ebbtide.ray
from ebbtide.ray import TenantFailed, run_tenants, verify_placement
from support import MIB

PROGRAMS = Path(__file__).with_name("programs")
pytestmark = pytest.mark.usefixtures("cluster")


def test_pipelines_run_together_each_on_its_own_nodes(cluster, tmp_path, monkeypatch):
    shutil.copy(PROGRAMS / "pipeline.py", tmp_path / "only_here.py")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("only_here")
    (meeting := tmp_path / "meeting").mkdir()
    os.remove(module.__file__)
    pipelines = dict.fromkeys("ab", functools.partial(module.pipeline, meeting))
    for name, rows in run_tenants(pipelines, memory=100 * MIB).items():
        node = cluster.ids[name]
        assert rows == 2 * [{"node": node, "actor_node": node, "memory": 100 * MIB}]
    placement = verify_placement()
    assert placement and placement.checked >= 2 * 6, placement


def test_misplaced_tasks_are_caught_and_a_cut_list_is_no_pass(cluster, monkeypatch):
    def stray():
        task = ray.remote(num_cpus=0)(lambda: None)
        never = task.options(name="pending", label_selector={"ray-subcluster": "none"}).remote()
        ray.get(task.options(name="headed", resources={"node:__internal_head__": 0.01}).remote())
        ray.get(task.options(name="next door", label_selector={"ray-subcluster": "b"}).remote())
        actor = ray.remote(type("Actor", (), {}))
        ray.get(
            actor.options(label_selector={"ray-subcluster": "b"}).remote().__ray_ready__.remote()
        )
        return [never]

    [never] = run_tenants({"a": stray})["a"]
    placement = verify_placement()
    assert not placement and placement.incomplete is None
    assert {(task.tenant, task.name, task.reason) for task in placement.misplaced} == {
        ("a", "Actor.__init__", "ran in the subcluster 'b'"),
        ("a", "Actor.__ray_ready__", "ran in the subcluster 'b'"),
        ("a", "headed", "ran on the head"),
        ("a", "next door", "ran in the subcluster 'b'"),
    }
    del never

    run_tenants({"a": lambda: None})
    monkeypatch.setattr("ray.util.state.common.RAY_MAX_LIMIT_FROM_API_SERVER", 2)
    placement = verify_placement()
    assert not placement and not placement.misplaced and "lists only 2" in placement.incomplete


def test_the_last_tasks_of_a_stalled_worker_are_waited_for():
    def stray():
        task = ray.remote(num_cpus=0, label_selector={"ray-subcluster": "b"})(lambda: None)
        ray.get(task.options(name="first").remote())
        while not list_tasks(filters=[("name", "=", "first")], raise_on_missing_output=False):
            time.sleep(0.1)
        ray.get(task.options(name="last").remote())
        # Ray leaves an idle worker alone while another holds its object.
        return os.getpid(), ray.put(None)

    pid, _object = run_tenants({"a": stray})["a"]
    os.kill(pid, signal.SIGSTOP)
    (resuming := threading.Timer(5, os.kill, [pid, signal.SIGCONT])).start()
    placement = verify_placement()
    resuming.join()
    assert {task.name for task in placement.misplaced} == {"first", "last"}


def test_a_greedy_tenant_fails_alone_on_a_shared_node():
    def greedy():
        return [ebbtide.ray.put(np.ones(MIB), timeout=0) for _ in range(100)]

    def modest():
        time.sleep(1)
        return ebbtide.ray.put(np.ones(4 * MIB))

    ebbtide.ray.init(limit="128MiB", tenants={"a": {"limit": "32MiB"}, "b": {"reserve": "64MiB"}})
    try:
        with pytest.raises(TenantFailed, match="tenant 'a' failed") as raised:
            run_tenants({"a": greedy, "b": modest}, subclusters={"a": "b"})
        assert isinstance(raised.value.failures["a"], ebbtide.StoreFull)
        assert "in greedy" in "".join(traceback.format_exception(raised.value))
        assert ebbtide.ray.get(raised.value.results["b"]).sum() == 4 * MIB
        assert verify_placement()
        with pytest.raises(ebbtide.InvalidInput, match="not among the tenants"):
            run_tenants({"c": modest}, subclusters={"c": "a"})
    finally:
        ebbtide.ray.shutdown()


def test_a_stage_that_raises_and_a_killed_pipeline_are_both_reported(tmp_path):
    def faulty_stage(batch):
        raise LookupError(ray.get_runtime_context().get_assigned_resources()["memory"])

    def raising():
        from ray import data

        data.range(1).map_batches(faulty_stage, memory=7 * MIB).take_all()

    def killed():
        with open(tmp_path / "runs", "a") as runs:
            runs.write("once")
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(TenantFailed, match=r"(?s)tenant 'a' failed.*tenant 'b' failed") as raised:
        run_tenants({"a": raising, "b": killed}, memory=100 * MIB)
    failures = raised.value.failures
    # The stage's own figure wins over the hint.
    assert "in faulty_stage" in str(failures["a"]) and f"Error: {7 * MIB}" in str(failures["a"])
    assert isinstance(failures["b"], ray.exceptions.WorkerCrashedError)
    assert (tmp_path / "runs").read_text() == "once" and raised.value.results == {}


@pytest.mark.parametrize(
    ("pipelines", "options", "cause"),
    [
        ({"c": print}, {}, "ray-subcluster=c"),
        ({"a": 1}, {}, "function"),
        ({"a": print}, {"subclusters": {"c": "a"}}, "no pipeline"),
        ({"a": print}, {"memory": 1 << 50}, "bytes of memory"),
        ({"a": print}, {"memory": "1GiB"}, "number of bytes"),
    ],
)
def test_what_could_never_run_is_refused(pipelines, options, cause):
    with pytest.raises(ebbtide.InvalidInput, match=cause):
        run_tenants(pipelines, **options)
