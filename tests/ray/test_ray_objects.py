"""`ebbtide.ray.put` and `get`."""

import asyncio
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state

import ebbtide
import ebbtide.ray
import support
from ebbtide.ray import get, put
from ebbtide.ray._objects import calls, registry
from ebbtide.ray._tenants.benchmark.cluster import add_node
from support import ALLOWANCE_BYTES, MIB, PATIENCE, eventually, is_running, kernel_bytes, python

PROGRAMS = Path(__file__).with_name("programs")
TENANTS = {"a": {"reserve": "64MiB"}, "b": {"limit": "48MiB"}}


# Workers cannot import these.
ray.cloudpickle.register_pickle_by_value(support)
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module", autouse=True)
def stores(cluster):
    ebbtide.ray.init(limit="512MiB", tenants=TENANTS)
    yield
    keepers = [node["default"]["keeper_pid"] for node in ebbtide.ray.stats().values()]
    ebbtide.ray.shutdown()
    assert eventually(lambda: not any(map(is_running, keepers)), PATIENCE)


@ray.remote(max_retries=0)
def call(function, *arguments):
    return function(*arguments)


def on(name, function, *arguments):
    return call.options(label_selector={"ray-subcluster": name}).remote(function, *arguments)


def make(on_node, nbytes=16 * MIB, **options):
    return ray.get(on(on_node, lambda: put(np.arange(nbytes // 8), **options)))


def is_right(ref, nbytes=16 * MIB):
    return np.array_equal(get(ref), np.arange(nbytes // 8))


def figure(key, node_id, tenant="default"):
    return ebbtide.ray.stats()[node_id][tenant][key]


def object_counts():
    return [t["objects"] for node in ebbtide.ray.stats().values() for t in node.values()]


def all_is_freed():
    return eventually(lambda: not any(object_counts()), PATIENCE)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_no_copy_on_one_node_and_one_copy_on_another(cluster):
    def look(ref):
        array = get(ref)
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "ebbtide-arena" in line]
        is_view = any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in spans)
        return is_view and not array.flags.writeable and (array == np.arange(len(array))).all()

    assert ebbtide.ray.stats() == {}
    ref = make("a", 100 * MIB)
    plasma_bytes = shutil.disk_usage("/dev/shm").used
    assert all(ray.get([on(name, look, ref) for name in "aabbbb"]))
    assert shutil.disk_usage("/dev/shm").used - plasma_bytes < 4 * MIB
    keepers = [figure("keeper_pid", node) for node in cluster.ids.values()]
    assert all(100 * MIB <= kernel_bytes(pid) < 100 * MIB + ALLOWANCE_BYTES for pid in keepers)
    assert not any(psutil.Process(pid).net_connections("inet") for pid in keepers)
    del ref
    assert all_is_freed()
    assert eventually(lambda: max(map(kernel_bytes, keepers)) < ALLOWANCE_BYTES, 15)


@pytest.mark.parametrize("rows", [3, 100_000])
def test_values_cross_whole(rows):
    def build():
        class Local:
            double = staticmethod(lambda x: 2 * x)

        grid = np.arange(rows * 4.0).reshape(rows, 4)
        table = pa.table({"n": np.arange(10 * rows)}).slice(1, rows)
        arrays = [grid, grid.T, grid[::2, 1:], np.empty(0), np.array(7), np.array(["é", None])]
        return {"arrays": arrays, "table": table, "bytes": b"x" * rows, "local": Local()}

    ref = ray.get(on("a", lambda: put(build())))
    value, expected = get(ref), build()
    assert all(map(np.array_equal, value["arrays"], expected["arrays"]))
    assert all(a.ctypes.data % 64 == 0 and not a.flags.writeable for a in value["arrays"][:3])
    assert value["table"] == expected["table"] and value["bytes"] == expected["bytes"]
    assert value["local"].double(2) == 4
    get(ref, writable=True)["arrays"][0][:] = -1
    assert np.array_equal(get(ref)["arrays"][0], expected["arrays"][0])


def test_a_tensor_is_the_readers_own():
    import torch

    ref = put(torch.ones(MIB, dtype=torch.bfloat16))
    get(ref).zero_()
    assert torch.equal(get(ref), torch.ones(MIB, dtype=torch.bfloat16))


def test_an_async_actor_gets_from_another_node():
    @ray.remote(label_selector={"ray-subcluster": "b"})
    class Reader:
        async def total(self, ref):
            return (await asyncio.to_thread(get, ref)).sum()

    reader, ref = Reader.remote(), make("a")
    assert ray.get([reader.total.remote(ref) for _ in range(4)]) == 4 * [np.arange(2 * MIB).sum()]


def test_refs_inside_an_object_live_as_long_as_it_does():
    outer = put([make("a"), ray.put("plain"), np.ones(MIB)])
    time.sleep(0.3)
    assert is_right(get(outer)[0]) and ray.get(get(outer)[1]) == "plain"
    del outer
    assert all_is_freed()


def parent_of(pid):
    return psutil.Process(pid).ppid()


def agent_pid(node_id):
    return parent_of(figure("keeper_pid", node_id))


def stall(pid, seconds=1.0):
    """The process wakes also if the caller has exited by then."""
    os.kill(pid, signal.SIGSTOP)
    wake = f"sleep {seconds}; kill -CONT {pid}"
    subprocess.run(["setsid", "--fork", "sh", "-c", wake], check=True)


def holds_exactly(count, node_id):
    """After the node's agent has dealt with the exits so far."""
    agent = psutil.Process(agent_pid(node_id))
    assert eventually(lambda: agent.status() != psutil.STATUS_STOPPED, PATIENCE)
    return eventually(lambda: figure("objects", node_id) == count, PATIENCE)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_killed_worker_loses_nothing_that_it_returned_and_leaks_nothing(cluster, is_async):
    class Worker:
        def make(self):
            self.kept = [put(np.ones(MIB)), put(np.arange(2 * MIB))]
            return os.getpid(), self.kept[1]

    class AsyncWorker(Worker):
        async def make(self):
            return Worker.make(self)

    kind = ray.remote(label_selector={"ray-subcluster": "a"})(AsyncWorker if is_async else Worker)
    worker = kind.remote()
    pid, ref = ray.get(worker.make.remote())
    os.kill(pid, signal.SIGKILL)
    assert holds_exactly(1, cluster.ids["a"])
    assert ray.get(on("b", lambda ref: np.array_equal(get(ref), np.arange(2 * MIB)), ref))
    del ref
    assert all_is_freed()


@pytest.mark.parametrize("way", ["returned", "nested", "lent", "forwarded", "owned"])
def test_an_object_outlives_a_worker_that_exits_while_its_agent_is_stalled(cluster, way):
    @ray.remote(num_cpus=0, label_selector={"ray-subcluster": "a"})
    class Shelf:
        def keep(self, ref):
            self.ref = ref

        def give(self):
            return self.ref

    @ray.remote(max_calls=1, num_cpus=0, label_selector={"ray-subcluster": "a"})
    def make_and_exit(shelf, node_id):
        # Only this worker's exit frees this one.
        sys.witness = put(np.ones(MIB))
        if way in ("forwarded", "owned"):
            made = on("a", put, np.arange(2 * MIB))
            ray.wait([made])
        else:
            made = put(np.arange(2 * MIB))
            made = put([made]) if way == "nested" else made
        stall(parent_of(ebbtide.ray.stats()[node_id]["default"]["keeper_pid"]))
        return ray.get(shelf.keep.remote(made)) if way in ("lent", "forwarded") else made

    shelf = Shelf.remote()
    ray.get(shelf.keep.remote(None))
    ref = ray.get(make_and_exit.remote(shelf, cluster.ids["a"]))
    ref = ray.get(ref) if way == "owned" else ref
    assert holds_exactly(1, cluster.ids["a"])
    ref = get(ref)[0] if way == "nested" else ref or ray.get(shelf.give.remote())
    assert is_right(ref)
    del ref, shelf
    assert all_is_freed()


def test_a_ref_is_awaited_through_another_workers_object():
    @ray.remote(num_cpus=0)
    class Reader:
        async def total(self, boxed):
            return (await asyncio.to_thread(get, await boxed[0])).sum()

    made, reader = on("a", put, np.arange(MIB)), Reader.remote()
    assert ray.get(reader.total.remote([made]), timeout=PATIENCE) == np.arange(MIB).sum()


@pytest.mark.parametrize("method", ["generate", "generate_async"])
def test_yielded_refs_outlive_a_slow_caller_and_their_generator(method):
    class Source:
        def generate(self, earlier, caller_pid):
            refs = [earlier, *(put(np.full(MIB // 64, number)) for number in range(1, 20))]
            stall(caller_pid)
            while refs:
                yield refs.pop(0)

    class AsyncSource:
        async def generate_async(self, *arguments):
            for ref in await asyncio.to_thread(list, Source().generate(*arguments)):
                yield ref

    def caller():
        source = ray.remote(num_cpus=0)(Source if method == "generate" else AsyncSource).remote()
        results = list(getattr(source, method).remote(put(np.zeros(MIB)), os.getpid()))
        ray.kill(source)
        assert eventually(lambda: not any(object_counts()), PATIENCE)
        return [get(ray.get(result))[-1] for result in results]

    assert ray.get(on("a", caller)) == list(range(20))


def test_a_task_yields_a_ref_of_another_node():
    @ray.remote(label_selector={"ray-subcluster": "b"})
    def generate(refs):
        yield [ray.put("plain"), *refs]

    [[plain, ref]] = ray.get(list(generate.remote([make("a")])))
    assert all_is_freed() and is_right(ref) and ray.get(plain) == "plain"


def test_an_agent_that_does_not_answer_is_not_replaced():
    def agent_on(*answers):
        agent = mock.Mock(**{"ping.remote": mock.AsyncMock(side_effect=answers)})
        agents = registry.Registry(None)
        agents._agents["node"] = agent, "home", {}
        return asyncio.run(agents.agent_on("node"))

    cut_off = ray.exceptions.ActorUnavailableError("cut off", None)
    with mock.patch("ray.kill") as kill:
        assert agent_on(cut_off, cut_off, None) == ("home", {})
        with pytest.raises(ebbtide.StoreGone, match="objects stay"):
            agent_on(cut_off, TimeoutError())
    assert not kill.called


def test_an_empty_agent_leaves_its_node_idle(cluster):
    def idle_nodes():
        status = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
        return {node.node_id.hex() for node in status.node_states if node.idle_duration_ms}

    ebbtide.ray.shutdown()
    ebbtide.ray.init(limit="512MiB", tenants=TENANTS)
    kept = make("a")
    make("b")
    assert cluster.ids["b"] not in idle_nodes()
    assert eventually(lambda: cluster.ids["b"] in idle_nodes(), 2 * PATIENCE)
    assert list(ebbtide.ray.stats()) == [cluster.ids["a"]] and cluster.ids["a"] not in idle_nodes()
    # The node's workers find a new agent by themselves.
    assert ray.get(on("b", is_right, kept)) and is_right(make("b"))


def test_a_full_tenant_stops_only_itself(no_collector):
    held = [put(np.arange(2 * MIB), tenant="b") for _ in range(2)]
    with pytest.raises(ebbtide.StoreFull, match="48 MiB"):
        put(np.arange(2 * MIB), tenant="b", timeout=0)
    small = [put(np.ones(60_000, "u1"), tenant="b", timeout=0) for _ in range(400)]
    assert get(small[-1]).all()
    remote = make("a", tenant="b")
    with pytest.raises(ebbtide.StoreFull):
        get(remote, timeout=0)
    assert is_right(put(np.arange(2 * MIB), tenant="a"))
    del held
    assert np.array_equal(get(remote, timeout=PATIENCE), np.arange(2 * MIB))
    # Nor has the failed `get` kept it.
    del remote
    assert all_is_freed()


def test_a_call_to_a_lost_actor_keeps_nothing_of_its_caller(no_collector):
    def fail(view):
        with pytest.raises(ebbtide.StoreGone, match="has been lost"):
            calls.result(actor.__ray_ready__.remote, "it", PATIENCE)

    actor = ray.remote(type("Actor", (), {"__init__": lambda self: 1 / 0})).remote()
    fail(get(put(np.ones(MIB))))
    assert all_is_freed()


def test_bad_input():
    for settings, cause in [
        ({"limit": "lots"}, "lots"),
        ({"retain": "soon"}, "soon"),
        ({"limit": "1GiB", "tenants": {"a": {"reserve": "2GiB"}}}, "reserves add up"),
        ({"tenants": {'a"]\nb': {}}}, "name"),
        ({"tenants": {"a": "1GiB"}}, "quota"),
        ({"tenants": ["a"]}, "must map"),
        ({}, "other settings"),
    ]:
        with pytest.raises(ebbtide.InvalidInput, match=cause):
            ebbtide.ray.init(**settings)
    ebbtide.ray.init(limit="512MiB", tenants=TENANTS)
    with pytest.raises(ebbtide.InvalidInput, match="no tenant 'c'"):
        put(1, tenant="c")
    with pytest.raises(ebbtide.InvalidInput, match="ObjectRef"):
        get(ray.put(1))


@pytest.mark.parametrize("victim", ["agent", "keeper"])
def test_a_killed_store_is_reported_and_replaced(cluster, victim):
    copied, uncopied = make("a"), make("a")
    view = get(copied)
    keeper = figure("keeper_pid", cluster.ids["a"])
    agent = parent_of(keeper)
    os.kill(agent if victim == "agent" else keeper, signal.SIGKILL)
    assert eventually(lambda: not is_running(keeper) and not is_running(agent), PATIENCE)
    with pytest.raises(ebbtide.StoreGone, match=cluster.ids["a"][:8]):
        get(uncopied)
    with pytest.raises(ebbtide.StoreGone):
        ray.get(on("a", get, uncopied))
    assert np.array_equal(view, np.arange(2 * MIB)) and is_right(make("a"))
    del view
    assert all_is_freed()


def test_a_node_that_joins_later_and_is_killed(cluster):
    node = add_node(
        cluster, num_cpus=1, object_store_memory=80 * MIB, labels={"ray-subcluster": "late"}
    )
    first, second = make("late"), make("late")
    assert is_right(first)
    keeper = figure("keeper_pid", node.node_id)
    cluster.remove_node(node, allow_graceful=False)
    assert eventually(lambda: not is_running(keeper), PATIENCE)
    with pytest.raises(ebbtide.StoreGone, match=node.node_id[:8]):
        get(second)
    assert node.node_id not in ebbtide.ray.stats() and all_is_freed()


def test_new_stores_follow_a_shutdown_at_once():
    old = put(np.arange(2 * MIB))
    view = get(old)
    ebbtide.ray.shutdown()
    ebbtide.ray.init(limit="512MiB", tenants=TENANTS)
    with pytest.raises(ebbtide.StoreGone):
        get(old)
    assert is_right(put(view))


def test_retain_reaches_the_nodes(cluster):
    ebbtide.ray.shutdown()
    ebbtide.ray.init(limit="512MiB", retain="forever")
    make("a")
    assert all_is_freed()
    # Longer than it stays warm by default.
    time.sleep(3)
    assert kernel_bytes(figure("keeper_pid", cluster.ids["a"])) >= 16 * MIB


def test_the_stores_end_with_their_job(cluster):
    keeper = int(python(PROGRAMS / "exit_with_stores.py", cluster.address).stdout.split()[-1])
    assert eventually(lambda: not is_running(keeper), PATIENCE)
