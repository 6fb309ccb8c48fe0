"""Ray calls home, so pytest starts itself again in a box, with no network but loopback."""

import os
import sys
import tempfile

import pytest

from support import BOXED, MIB, can_box, has_module, need

IS_BOXED = "RAY_TESTS_ARE_BOXED"
HAS_RAY = all(map(has_module, ["ray", "grpc", "aiohttp_cors", "pandas", "pyarrow", "torch"]))

# By default workers yield to all else, and on a busy machine they would starve.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Called only if the command line names this folder, or something in it."""
    if IS_BOXED not in os.environ and can_box():
        command = [BOXED, sys.executable, "-m", "pytest", *config.invocation_params.args]
        os.execve(BOXED, command, os.environ | {IS_BOXED: "1"})


class Unrunnable(pytest.Module):
    def collect(self):
        need(HAS_RAY, "Ray with its extras, pandas, pyarrow and torch")
        need(False, "a box: `pytest tests/ray`, with root or user namespaces")


def pytest_pycollect_makemodule(module_path, parent):
    if not (HAS_RAY and IS_BOXED in os.environ):
        return Unrunnable.from_parent(parent, path=module_path)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Several clusters at once miss Ray's deadlines, so the shared one starts after all others."""
    if IS_BOXED in os.environ:
        items.sort(key=lambda item: "cluster" in item.fixturenames)


@pytest.fixture(scope="session")
def cluster():
    """A head without CPUs, and a node for each of the subclusters `a` and `b`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        os.environ.update(RAY_TMPDIR=directory, no_proxy="*")
        os.environ.update(RAY_enable_worker_prestart="0", RAY_enable_metrics_collection="0")
        # A worker takes seconds to import Ray Data, and by default is ended after one idle second.
        os.environ.update(RAY_idle_worker_killing_time_threshold_ms="20000")
        import ray
        from ray.cluster_utils import Cluster

        from ebbtide.ray._tenants.benchmark.cluster import HEAD_NODE, add_node

        cluster = Cluster()
        add_node(cluster, object_store_memory=128 * MIB, include_dashboard=True, **HEAD_NODE)
        cluster.ids = {}
        for name in "ab":
            labels = {"ray-subcluster": name}
            node = add_node(cluster, num_cpus=2, object_store_memory=512 * MIB, labels=labels)
            cluster.ids[name] = node.node_id
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
        ray.shutdown()
        for node in cluster.list_all_nodes():
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
