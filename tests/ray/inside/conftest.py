import os
import socket
import tempfile

import pytest

from support import MIB

assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "not boxed"

# By default workers yield to all else, and on a busy machine they would starve.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112


@pytest.fixture(scope="session")
def cluster(request):
    """A head without CPUs, and a node for each of the subclusters `a` and `b`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        os.environ.update(RAY_TMPDIR=directory, no_proxy="*")
        os.environ.update(RAY_enable_worker_prestart="0", RAY_enable_metrics_collection="0")
        # A worker takes seconds to import Ray Data, and by default is ended after one idle second.
        os.environ.update(RAY_idle_worker_killing_time_threshold_ms="20000")
        import ray
        from ray.cluster_utils import Cluster

        from ebbtide.ray._isolation.cluster import HEAD_NODE, add_node

        # It is slow to start, and Ray Data's tests can do without.
        dashboard = not all(i.path.name.startswith("test_ray_data") for i in request.session.items)
        cluster = Cluster()
        add_node(cluster, object_store_memory=128 * MIB, include_dashboard=dashboard, **HEAD_NODE)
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
