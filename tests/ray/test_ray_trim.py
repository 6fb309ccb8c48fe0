"""`ebbtide ray trim`, judged by the size of /dev/shm."""

import json
import os
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import ray

from planting import only
from support import EBBTIDE, MIB, PATIENCE, ROOT, boxed, need, python, run

PROGRAMS = Path(__file__).with_name("programs")
OLD_RAY = ROOT / ".venv" / "old-ray"


def shm_bytes():
    return shutil.disk_usage("/dev/shm").used


def trim(*options, **keywords):
    return run([EBBTIDE, "ray", "trim", *options], check=False, **keywords)


@ray.remote(num_cpus=1)
class Holder:
    def fill(self):
        """Touches nearly all of the store, and keeps every eighth object."""
        refs = [ray.put(np.full(8 * MIB, n, "u1")) for n in range(48)]
        self.kept = refs[::8]
        self.views = ray.get(self.kept)

    def is_intact(self):
        arrays = self.views + ray.get(self.kept)
        return all((array == 8 * (n % 6)).all() for n, array in enumerate(arrays))

    def work(self):
        time.sleep(10 * PATIENCE)


def test_idle_nodes_are_trimmed_and_a_busy_one_is_left_alone(cluster):
    idle, busy = (Holder.options(label_selector={"ray-subcluster": n}).remote() for n in "ab")
    ray.get([idle.fill.remote(), busy.fill.remote()])
    busy.work.remote()
    before = shm_bytes()

    dry = trim("--dry-run", env={"RAY_ADDRESS": cluster.address})
    assert "Nothing was changed" in dry.stdout and "busy: tasks are running" in dry.stdout, dry
    assert shm_bytes() >= before > 2 * 384 * MIB

    result = trim("--address", cluster.address, "--json")
    assert result.returncode == 1, result
    nodes = json.loads(result.stdout)["nodes"]
    a, b = (only(nodes, node_id=cluster.ids[name]) for name in "ab")
    assert a["outcome"] == "trimmed" and a["live_bytes"] == pytest.approx(48 * MIB, abs=2 * MIB)
    assert a["after_bytes"] - a["live_bytes"] < 0.1 * (a["before_bytes"] - a["live_bytes"])
    assert b["outcome"] == "busy" and b["after_bytes"] >= b["before_bytes"] >= 384 * MIB
    returned = sum(node["before_bytes"] - node["after_bytes"] for node in nodes)
    assert before - shm_bytes() == pytest.approx(returned, abs=4 * MIB)
    assert ray.get(idle.is_intact.remote())
    ray.kill(idle)
    ray.kill(busy)


@pytest.mark.parametrize(
    ("node", "filesystem", "reason"),
    [
        ({"RAY_preallocate_plasma_memory": "1"}, None, "preallocated"),
        ({"RAY_object_spilling_threshold": "0.01"}, None, "spilling threshold"),
        ({}, "ext4", "on disk"),
        ({}, "hugetlbfs", "huge pages"),
    ],
)
def test_a_store_that_breaks_an_assumption_is_refused(cluster, node, filesystem, reason):
    """Through the node's task alone, since a node for each case would take too long to start."""

    @ray.remote(num_cpus=0, max_calls=1)
    def trim_here():
        import builtins
        import io
        import runpy

        os.environ.update(node)
        core = runpy.run_path(str(ROOT / "python/ebbtide/ray/trim/trim.py"))
        if filesystem:
            real = builtins.open
            with real("/proc/self/mountinfo") as file:
                mounts = file.read().replace("tmpfs", filesystem)
            core["Plasma"].__init__.__globals__["open"] = lambda path, **options: (
                io.StringIO(mounts) if "mountinfo" in path else real(path, **options)
            )
        here = ray.get_runtime_context().get_node_id()
        return core["trim_node"](next(n for n in ray.nodes() if n["NodeID"] == here), False)

    report = ray.get(trim_here.remote())
    assert report["outcome"] != "trimmed" and reason in report["reason"]


def test_the_balloon_gives_way_to_objects_that_arrive(cluster):
    @ray.remote(num_cpus=0, max_calls=1, label_selector={"ray-subcluster": "a"})
    def trim_here(node):
        from ebbtide.ray.trim import trim

        # Leaves pages to return.
        ray.put(np.ones(128 * MIB, "u1"))
        # If Ray freed that, or an earlier test's objects, only later, it would hide the arrival.
        while trim.read_usage(node).used_bytes > 4 * MIB:
            time.sleep(0.1)
        punch, arrivals = trim.Plasma.punch, []

        def punch_and_put(plasma, array):
            punch(plasma, array)
            if not arrivals:
                arrivals.append(ray.put(np.ones(32 * MIB, "u1")))

        trim.Plasma.punch = punch_and_put
        # Earlier tests' work may still be ending.
        for _ in range(PATIENCE):
            report = trim.trim_node(node, False)
            if arrivals:
                break
        return report, bool(ray.get(arrivals[0]).all())

    report, is_intact = ray.get(trim_here.remote(only(ray.nodes(), NodeID=cluster.ids["a"])))
    assert (report["outcome"], report["reason"]) == ("busy", "work arrived meanwhile") and is_intact


def test_a_stall_does_not_pass_for_a_store_at_rest(monkeypatch):
    from ebbtide.ray.trim import trim

    def read_usage(node):
        looks.append(node)
        time.sleep(0.2 if len(looks) == 2 else 0)
        return trim.Usage(used_bytes=MIB if len(looks) < 4 else 0, is_working=False)

    looks = []
    monkeypatch.setattr(trim, "read_usage", read_usage)
    monkeypatch.setattr(trim, "WATCH_SECONDS", 0.01)
    monkeypatch.setattr(trim, "freeing_seconds", lambda: 0.05)
    assert trim.watch({}).used_bytes == 0


def test_a_node_whose_task_dies_is_reported(cluster, monkeypatch):
    from ebbtide.ray.trim import trim

    monkeypatch.setattr(trim, "trim_node", lambda node, is_dry_run: os._exit(1))
    reports = trim.trim_cluster(False)
    assert {report["node_id"] for report in reports} > set(cluster.ids.values())
    assert all(report["outcome"] == "failed" and report["reason"] for report in reports)


def test_bad_usage_and_a_missing_cluster():
    assert "trim" in run([EBBTIDE, "ray", "--help"]).stdout
    assert run([EBBTIDE, "ray", "prune"], check=False).returncode == 2
    result = trim("--address", "nonsense")
    assert result.returncode == 2 and "HOST:PORT" in result.stderr
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = trim("--address", f"127.0.0.1:{unheard.getsockname()[1]}")
    assert result.returncode == 1 and "no Ray answers" in result.stderr


def test_the_file_alone_trims_an_old_ray_that_was_once_full():
    need((OLD_RAY / "ray").exists(), "Ray 2.9.3, and so Python 3.11")
    with tempfile.TemporaryDirectory() as directory:
        copy = shutil.copy(ROOT / "python/ebbtide/ray/trim/trim.py", directory)
        environment = {"PYTHONPATH": str(OLD_RAY), "RAY_TMPDIR": directory}
        output = python(PROGRAMS / "once_full.py", copy, prefix=boxed(), env=environment).stdout
    print(output, file=sys.stderr)
    before, after = map(int, output.split()[-2:])
    assert "Returned" in output and before > 250 * MIB
    assert after - 16 * MIB < 0.25 * (before - 16 * MIB)
