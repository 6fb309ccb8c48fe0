"""ebbtide on a local Ray cluster, beside stock Ray on the same kind of cluster."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.cluster_utils import Cluster

import ebbtide.ray
from ebbtide.ray._tenants.benchmark.cluster import add_node
from harness import GIB, MIB, heading, row, size_text, time_text


@contextlib.contextmanager
def cluster(*nodes: dict[str, Any]) -> Iterator[Cluster]:
    """The first node is the head."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        os.environ.update(RAY_TMPDIR=directory, no_proxy="*")
        local = Cluster()
        for options in nodes:
            add_node(local, include_dashboard=False, **options)
        ray.init(local.address, log_to_driver=False, logging_level="ERROR")
        try:
            yield local
        finally:
            ray.shutdown()
            for node in local.list_all_nodes():
                node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


def ray_command(*arguments: str) -> Any:
    command = [Path(sys.executable).with_name("ebbtide"), "ray", *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def plasma_bytes() -> int:
    return shutil.disk_usage("/dev/shm").used


def ray_trim() -> None:
    heading("`ray trim`, with 64 MiB of live objects", "% returned")
    cases = [("1 GiB put and dropped", 2 * GIB, 128, 90), ("A store once full", GIB, 126, 75)]
    for measure, capacity_bytes, count, target in cases:
        with cluster({"num_cpus": 1, "object_store_memory": capacity_bytes}) as local:
            views = [ray.get(ray.put(np.full(8 * MIB, n, "u1"))) for n in range(count)][::16]
            before, started = plasma_bytes(), time.perf_counter()
            report = ray_command("trim", "--address", local.address)
            after, seconds = plasma_bytes(), time.perf_counter() - started
            assert report["nodes"][0]["outcome"] == "trimmed"
            assert all((view == 16 * n).all() for n, view in enumerate(views))
            del views
        ours, returned = f"{size_text(after)} in {seconds:.1f} s", before - after
        row(
            measure,
            ours,
            f"Ray {size_text(before)}",
            100 * returned / (before - 64 * MIB),
            f">= {target}",
        )


def ray_objects() -> None:
    heading("Between two Ray tasks on one node", "Times faster")

    @ray.remote
    def write(is_ours: bool, cache: dict[str, Any] = {}) -> list[Any]:  # noqa: B006
        if not cache:
            cache["array"] = np.ones(16 * MIB, np.uint8)
        return [(ebbtide.ray if is_ours else ray).put(cache["array"])]

    @ray.remote
    def read(is_ours: bool, refs: list[Any]) -> int:
        return int((ebbtide.ray if is_ours else ray).get(refs[0])[::4096].sum())

    def seconds(is_ours: bool) -> float:
        started = time.perf_counter()
        for _ in range(64):
            assert ray.get(read.remote(is_ours, write.remote(is_ours))) == 4096
        return (time.perf_counter() - started) / 64

    with cluster({"num_cpus": 2, "object_store_memory": 2 * GIB}):
        ebbtide.ray.init()
        rounds = [(seconds(True), seconds(False)) for _ in range(6)][1:]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    row("Put and get 16 MiB", time_text(ours), f"Ray {time_text(theirs)}", theirs / ours, ">= 1")


def ray_tenants() -> None:
    os.environ.pop("RAY_ADDRESS", None)
    report = ray_command("tenants")
    assert report["verdict"] != "unknown" and len(report["trials"]) == 4, report["reasons"]
    solo, together, shared, stock = (trial["runs"] for trial in report["trials"])
    placements = [trial["placement"] for trial in report["trials"]]

    heading("Two tenants on Ray", "Figure")
    slower, alone = max(run["seconds"] for run in together), solo[0]["seconds"]
    measure = "The slower of two, in times solo"
    row(measure, time_text(slower), f"Solo {time_text(alone)}", slower / alone, "<= 1.15")
    misplaced = sum(len(placement["misplaced"]) for placement in placements)
    checked = sum(placement["checked"] for placement in placements)
    row("Tasks misplaced", f"{misplaced} of {checked}", "", misplaced, "<= 0")
    ours, theirs = shared[0]["seconds"], stock[0]["seconds"]
    measure = "Beside a greedy tenant, in times stock"
    row(measure, time_text(ours), f"Ray {time_text(theirs)}", ours / theirs)
    ours, theirs = shared[1]["hoarded_bytes"], stock[1]["hoarded_bytes"]
    measure = "What the greedy one holds, in times stock"
    row(measure, size_text(ours), f"Ray {size_text(theirs)}", ours / theirs)
