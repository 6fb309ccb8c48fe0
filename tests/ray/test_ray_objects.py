"""`ebbtide.ray.put` and `get`."""

import asyncio
import gc
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pytest
import ray

import ebbtide
import ebbtide.ray
from ebbtide.ray import _calls, _handover, get, put
from ebbtide.ray._isolation.cluster import add_node
from support import ALLOWANCE_BYTES, MIB, PATIENCE, eventually, is_running, kernel_bytes, python

PROGRAMS = Path(__file__).with_name("programs")
TENANTS = {"a": {"reserve": "64MiB"}, "b": {"limit": "48MiB"}}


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


def all_is_freed():
    def counts():
        return [t["objects"] for node in ebbtide.ray.stats().values() for t in node.values()]

    return eventually(lambda: not any(counts()), PATIENCE)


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


def test_a_killed_worker_loses_nothing_that_it_handed_on_and_leaks_nothing(cluster):
    @ray.remote(label_selector={"ray-subcluster": "a"})
    class Worker:
        def make(self):
            self.kept = [put(np.ones(MIB)), put(np.ones(MIB))]
            return os.getpid(), put(np.arange(2 * MIB))

        def drop_one(self):
            self.kept.pop()

    worker = Worker.remote()
    pid, ref = ray.get(worker.make.remote())
    assert is_right(ref)
    # The agent hears from a worker in order, so once this is freed it knows who has `ref`.
    ray.get(worker.drop_one.remote())
    assert eventually(lambda: figure("objects", cluster.ids["a"]) == 2, PATIENCE)
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: figure("objects", cluster.ids["a"]) == 1, PATIENCE)
    assert ray.get(on("b", lambda ref: np.array_equal(get(ref), np.arange(2 * MIB)), ref))
    del ref
    assert all_is_freed()


def test_an_object_outlives_a_worker_that_exits_on_returning_it():
    @ray.remote(max_calls=1)
    def make_and_exit():
        # Once this is freed, the agent is listening. Ray's exit would not wait for that.
        put(np.ones(MIB))
        while any(node["default"]["objects"] for node in ebbtide.ray.stats().values()):
            time.sleep(0.02)
        return put(np.arange(2 * MIB))

    assert all_is_freed()
    ref = ray.get(make_and_exit.remote())
    time.sleep(1)
    assert is_right(ref)


def test_refs_that_a_generator_yields_stay_alive_for_a_slow_caller():
    # A busy machine adds its own stalls to the one that is made here.
    hold_seconds = 3 * _handover.HOLD_SECONDS

    @ray.remote
    def stream(caller_pid):
        put(np.ones(MIB))
        os.kill(caller_pid, signal.SIGSTOP)
        threading.Timer(0.5, os.kill, [caller_pid, signal.SIGCONT]).start()
        with mock.patch.object(_handover, "HOLD_SECONDS", hold_seconds):
            for number in range(100):
                yield put(np.full(MIB // 64, number))

    def caller():
        results = stream.remote(os.getpid())
        ray.get(results.completed())
        time.sleep(hold_seconds + 0.5)
        return [get(ray.get(result))[-1] for result in results]

    assert ray.get(on("a", caller)) == list(range(100))
    assert all_is_freed()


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
            _calls.result(actor.__ray_ready__.remote(), "it", PATIENCE)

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


def parent_of(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[1])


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
