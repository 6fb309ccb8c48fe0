"""The nodes that the benchmark runs on: the user's, or local ones."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray._private import ray_constants

from ebbtide._errors import Error
from ebbtide.ray._tenants.placement import LABEL
from ebbtide.ray.trim.trim import GIB, MIB, size_text

# Nothing scales the cluster, or shows its logs.
HEAD_NODE = {"num_cpus": 0, "no_monitor": True, "include_log_monitor": False}
CPU_NODE = {"num_cpus": 1, "memory": 2 * GIB, "object_store_memory": 128 * MIB}
# Its GPU is only a figure for the scheduler.
GPU_NODE = {"num_cpus": 0, "num_gpus": 1, "memory": 8 * GIB, "object_store_memory": 256 * MIB}
NODE_RETRIES = 2
START_SECONDS = 300


@dataclass(frozen=True)
class Subcluster:
    label: str
    nodes: list[dict[str, Any]]

    def total(self, resource: str) -> int:
        return int(sum(node["Resources"].get(resource, 0) for node in self.nodes))

    def check(self, memory: int | None) -> None:
        """Refuses what Ray would leave pending for ever."""
        if not self.total("CPU"):
            raise Error(f"the subcluster {self.label!r} has no CPU")
        for kind in filter(self.total, ("CPU", "GPU")):
            having = [node["Resources"] for node in self.nodes if node["Resources"].get(kind)]
            most_bytes = int(max(resources.get("memory", 0) for resources in having))
            if memory and memory > most_bytes:
                raise Error(
                    f"--memory is more than any {kind} node of {self.label!r} has: "
                    f"{size_text(most_bytes)} at most"
                )


def two_subclusters() -> tuple[Subcluster, Subcluster]:
    """The first two by name."""
    nodes = [node for node in ray.nodes() if node["Alive"] and LABEL in node["Labels"]]
    labels = sorted({node["Labels"][LABEL] for node in nodes})
    if len(labels) < 2:
        raise Error(
            f"it takes two subclusters, and the cluster has {len(labels)}. "
            f"Start its nodes with `ray start --labels {LABEL}=NAME`."
        )
    first, second = (
        Subcluster(label, [node for node in nodes if node["Labels"][LABEL] == label])
        for label in labels[:2]
    )
    return first, second


def add_node(cluster: Any, **options: Any) -> Any:
    """Starts a node, also on a machine that is too busy for Ray's own deadlines."""
    ray_constants.RAY_DASHBOARD_STARTUP_TIMEOUT_S = START_SECONDS
    os.environ["RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT"] = str(START_SECONDS)
    # No setting extends the 15 s that a raylet gives its agents.
    for _ in range(NODE_RETRIES):
        try:
            return cluster.add_node(**options)
        # Ray raises a plain exception.
        except Exception as error:
            if "timed out during startup" not in str(error):
                raise
    return cluster.add_node(**options)


@contextlib.contextmanager
def local_cluster(directory: str) -> Iterator[str]:
    """Gives the address of a new cluster, whose files are all in `directory`."""
    os.environ.update(
        RAY_TMPDIR=directory,
        RAY_USAGE_STATS_ENABLED="0",
        no_proxy="*",
        # Five nodes share this machine's cores, and the tenants use neither.
        RAY_enable_worker_prestart="0",
        RAY_enable_metrics_collection="0",
    )
    # Ray would refuse a GPU that this does not list.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        add_node(cluster, object_store_memory=80 * MIB, include_dashboard=True, **HEAD_NODE)
        for label in "ab":
            for node in (CPU_NODE, GPU_NODE):
                add_node(cluster, labels={LABEL: label}, **node)
        yield cluster.address
    finally:
        for node in cluster.list_all_nodes():
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
