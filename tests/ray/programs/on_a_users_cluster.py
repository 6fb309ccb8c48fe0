"""Usage: on_a_users_cluster.py HIDDEN COMMAND... Prints what came of each step."""

import json
import os
import subprocess
import sys

import psutil
import ray
import ray.cluster_utils

import ebbtide.ray
from ebbtide.ray._tenants.benchmark.cluster import add_node

hidden, *command = sys.argv[1:]
cluster = ray.cluster_utils.Cluster()
os.environ.update(RAY_enable_worker_prestart="0", RAY_enable_metrics_collection="0")
os.environ["PYTHONPATH"] = hidden
# The mistake: the head has a tenant's label, and its CPU.
add_node(cluster, labels={"ray-subcluster": "a"}, include_dashboard=True)
del os.environ["PYTHONPATH"]
seen = {}


def tenants(*options, **environment):
    result = subprocess.run(
        [*command, *options], env=os.environ | environment, capture_output=True, text=True
    )
    return result.returncode, result.stdout, result.stderr


seen["one subcluster"] = tenants("--address", cluster.address)
os.environ["PYTHONPATH"] = hidden
add_node(cluster, labels={"ray-subcluster": "b"})
del os.environ["PYTHONPATH"]


def has_ebbtide(batch=None):
    try:
        import ebbtide  # noqa: F401
    except ImportError:
        return {"has_ebbtide": [False]}
    return {"has_ebbtide": [True]}


def pipeline():
    return [has_ebbtide(), *ray.data.range(1).map_batches(has_ebbtide).take_all()]


ray.init(cluster.address, log_to_driver=False)
seen["stock"] = ebbtide.ray.run_tenants({"b": pipeline}), bool(ebbtide.ray.verify_placement())
ray.shutdown()

seen["misplaced"] = tenants("--batches", "8", "--profile", RAY_ADDRESS=cluster.address)

pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
with psutil.Popen([*command, "--json", "--address", cluster.address], **pipes) as process:
    next(line for line in process.stderr if "starting" in line)
    [driver] = [child for child in process.children() if "spawn_main" in str(child.cmdline())]
    driver.kill()
    seen["killed"] = process.wait(), json.load(process.stdout)
print(json.dumps(seen), flush=True)
os._exit(0)
