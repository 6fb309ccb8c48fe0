"""One Ray Data job with its blocks in ebbtide, and then in Ray's own store, on the same cluster."""

import logging
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.data

import ebbtide.ray
from harness import GIB, MIB, heading, row, size_text, time_text
from on_ray import cluster, plasma_bytes

BLOCK_MIB, BLOCKS = 32, 64
ROUNDS = 3


def job(blocks: int, block_mib: int, first_node: str, second_node: str) -> float:
    """Tasks make rows of 1 MiB, other tasks transform them, and a third stage sums them up."""

    def make(batch: Any) -> Any:
        return {"x": np.broadcast_to(batch["id"][:, None], (len(batch["id"]), MIB // 8)).copy()}

    def stage(dataset: Any, function: Any, node: str, cpus: float) -> Any:
        # Stages that reserve different amounts are not fused.
        selector = {"node": node}
        return dataset.map_batches(
            function, batch_size=None, num_cpus=cpus, label_selector=selector
        )

    started, count = time.perf_counter(), blocks * block_mib
    dataset = stage(ray.data.range(count, override_num_blocks=blocks), make, first_node, 1)
    dataset = stage(dataset, lambda batch: {"x": batch["x"] + 1}, second_node, 0.9)
    dataset = stage(dataset, lambda batch: {"sum": [batch["x"].sum()]}, second_node, 0.8)
    assert sum(r["sum"] for r in dataset.iter_rows()) == count * (count + 1) // 2 * MIB // 8
    return time.perf_counter() - started


def store_bytes() -> int:
    """The kernel's figure for the files of the job's stores."""
    sizes = {}
    for node in ebbtide.ray.stats().values():
        for path in Path(f"/proc/{node['default']['keeper_pid']}/fd").iterdir():
            if os.readlink(path).startswith("/memfd:ebbtide"):
                sizes[path.stat().st_ino] = 512 * path.stat().st_blocks
    return sum(sizes.values())


def compare(where: str, first_node: str, second_node: str) -> None:
    names = sorted({first_node, second_node})
    nodes = [
        {"num_cpus": 4 // len(names), "object_store_memory": 2 * GIB, "labels": {"node": name}}
        for name in names
    ]
    with cluster(*nodes):
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        rounds, held = [], []
        for number in range(ROUNDS):
            ebbtide.ray.enable_data()
            # Starts the workers and the stores.
            job(4, 1, first_node, second_node)
            ours = job(BLOCKS, BLOCK_MIB, first_node, second_node)
            if number == 0:
                time.sleep(10)
                held.append(plasma_bytes() + store_bytes())
            ebbtide.ray.shutdown()
            job(4, 1, first_node, second_node)
            rounds.append((ours, job(BLOCKS, BLOCK_MIB, first_node, second_node)))
            if number == 0:
                time.sleep(10)
                held.append(plasma_bytes())
    measure = f"Shared memory 10 s later, {where}"
    row(measure, size_text(held[0]), f"Ray {size_text(held[1])}", held[0] / held[1], "<= 0.05")
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    row(f"Time, {where}", time_text(ours), f"Ray {time_text(theirs)}", ours / theirs, "<= 1.1")


def ray_data() -> None:
    heading("A Ray Data job of 2 GiB", "Times stock")
    compare("on one node", "a", "a")
    compare("across two", "a", "b")
