"""`enable_data`: Ray Data's blocks in the stores."""

import gc
import hashlib
import os
import signal
import sys
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import ray.data
from ray.data import ActorPoolStrategy, DataContext

import ebbtide
import ebbtide.ray
from ebbtide.ray._isolation.cluster import add_node
from support import (
    ALLOWANCE_BYTES,
    KIB,
    MIB,
    PATIENCE,
    eventually,
    is_running,
    kernel_bytes,
    python,
)

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

WIDTH = 4096
# Each block has 8 MiB.
BLOCK_ROWS = 256
TENANTS = {"a": {}, "b": {"limit": "20MiB"}}


@pytest.fixture(scope="module", autouse=True)
def context(cluster):
    context = DataContext.get_current().copy()
    context.default_hash_shuffle_parallelism = 2
    context.shuffle_compression = "none"
    context.enable_progress_bars = False
    with DataContext.current(context):
        start()
        yield context
    ebbtide.ray.shutdown()


@pytest.fixture(autouse=True)
def leaks_nothing():
    yield
    assert all_is_freed()


def start():
    ebbtide.ray.init(limit="1GiB", tenants=TENANTS, retain=0)
    ebbtide.ray.enable_data()


def total(key="objects", tenant=None):
    nodes = ebbtide.ray.stats().values()
    return sum(node[name][key] for node in nodes for name in ([tenant] if tenant else node))


def all_is_freed():
    # Datasets are in cycles.
    return eventually(lambda: gc.collect() >= 0 and total() == 0, PATIENCE)


def widen(batch):
    ids = batch["id"]
    return {"id": ids, "x": ids[:, None] * WIDTH + np.arange(WIDTH)}


def on(name):
    return {"label_selector": {"ray-subcluster": name}}


def rows(blocks, function=widen, **options):
    ids = ray.data.range(blocks * BLOCK_ROWS, override_num_blocks=blocks)
    return ids.map_batches(function, batch_size=None, **options)


def ids_of(batches):
    """In their order, once each row has proved to be right."""
    ids = []
    for batch in batches:
        assert np.array_equal(np.stack(batch["x"]), widen(batch)["x"])
        ids += batch["id"].tolist()
    return ids


def is_whole(batches, blocks):
    return sorted(ids_of(batches)) == list(range(blocks * BLOCK_ROWS))


def refs_of(dataset):
    return [ref for bundle in dataset.iter_internal_ref_bundles() for ref in bundle.block_refs]


def stub_count(dataset):
    places = ray.experimental.get_local_object_locations(refs_of(dataset))
    return sum(100 * KIB < place["object_size"] < 110 * KIB for place in places.values())


class Same:
    def __call__(self, batch):
        return batch


def first_time(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def kill_agent(node_id):
    keeper = ebbtide.ray.stats()[node_id]["default"]["keeper_pid"]
    with open(f"/proc/{keeper}/stat") as stat:
        os.kill(int(stat.read().rpartition(")")[2].split()[1]), signal.SIGKILL)
    assert eventually(lambda: not is_running(keeper), PATIENCE)


def contents(dataset):
    """The kinds of block, the schema, and a digest of each row. Where blocks are cut may vary."""
    digests = []
    for batch in dataset.iter_batches(batch_size=None):
        for row in zip(*batch.values(), strict=True):
            digests.append(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in row)).digest())
    kinds = {type(block) for block in ray.get(refs_of(dataset)) if len(block)}
    return kinds, str(dataset.schema()), digests


def test_results_are_stocks(context, monkeypatch):
    def to_arrow(batch):
        return pa.table({"id": batch["id"], "text": [f"{id:é>4096}" for id in batch["id"]]})

    def to_frame(frame):
        return frame.assign(
            kind=pd.Categorical(frame["id"].to_numpy(int) % 3), half=frame["id"] / 2
        )

    def halves(batch):
        return batch | {"half": batch["id"] % 2}

    def outcomes():
        source = rows(4).materialize()
        texts = source.map_batches(to_arrow, batch_size=None)
        datasets = {
            "tasks": source,
            "arrow": texts,
            "pandas": texts.map_batches(to_frame, batch_size=None, batch_format="pandas"),
            "pool": source.map_batches(Same, batch_size=None, compute=ActorPoolStrategy(size=1)),
            "sort": source.sort("id", descending=True),
            "random_shuffle": source.random_shuffle(seed=7),
            "repartition": source.repartition(3),
            "groupby": source.map_batches(halves).groupby("half").map_groups(lambda rows: rows),
        }
        for name, dataset in datasets.items():
            dataset = dataset.materialize()
            kinds, schema, digests = contents(dataset)
            digests = sorted(digests) if name == "groupby" else digests
            yield name, (kinds, schema, digests), stub_count(dataset)

    monkeypatch.setattr(context, "batch_to_block_arrow_format", False)
    monkeypatch.setattr(context.execution_options, "preserve_order", True)
    monkeypatch.setattr(context.execution_options, "label_selector", {"ray-subcluster": "a"})
    ours = list(outcomes())
    ebbtide.ray.shutdown()
    try:
        for (name, got, stubs), (_, stocks, no_stubs) in zip(ours, outcomes(), strict=True):
            assert len(set(got[2])) == 4 * BLOCK_ROWS and got == stocks, name
            assert stubs and not no_stubs, name
    finally:
        start()
    kinds = {name: got[0] for name, got, _ in ours}
    assert (kinds["arrow"], kinds["pandas"]) == ({pa.Table}, {pd.DataFrame})


def test_torch_batches_and_the_memory_goes_back():
    dataset = rows(4, **on("a")).materialize()
    assert total() == 4
    batches = dataset.iter_torch_batches(batch_size=100)
    assert is_whole(({key: value.numpy() for key, value in b.items()} for b in batches), 4)
    keepers = [node["default"]["keeper_pid"] for node in ebbtide.ray.stats().values()]
    assert max(map(kernel_bytes, keepers)) >= 32 * MIB
    del dataset, batches
    assert all_is_freed()
    assert eventually(lambda: max(map(kernel_bytes, keepers)) < ALLOWANCE_BYTES, PATIENCE)


def test_the_shards_of_a_split_dataset_are_read_in_other_processes():
    @ray.remote(num_cpus=0)
    def read(shard):
        blocks = list(shard.iter_batches(batch_size=None, batch_format="pyarrow"))
        addresses = [block["id"].chunk(0).buffers()[1].address for block in blocks]
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "ebbtide-arena" in line]
        is_view = any(int(a, 16) <= address < int(b, 16) for a, b in spans for address in addresses)
        return is_view, [id for block in blocks for id in block["id"].to_pylist()]

    shards = rows(4).streaming_split(2, equal=True)
    (is_view, first), (_, second) = ray.get([read.remote(shard) for shard in shards])
    assert is_view and sorted(first + second) == list(range(4 * BLOCK_ROWS))


def test_a_block_lives_as_long_as_any_dataset_that_has_it():
    first, second = (rows(2, **on("a")).materialize() for _ in range(2))
    passed_along = first.union(second).randomize_block_order().materialize()
    kept = refs_of(passed_along)[0]
    del first, second
    gc.collect()
    assert len(ids_of(passed_along.iter_batches())) == 4 * BLOCK_ROWS
    del passed_along
    # It, and the driver's copy.
    assert eventually(lambda: gc.collect() >= 0 and total() == 2, PATIENCE)
    assert ray.get(kept).num_rows == BLOCK_ROWS


def test_work_that_is_cut_short_leaks_nothing(context, monkeypatch):
    def endless(batch):
        while True:
            yield widen(batch)

    def fails(batch):
        yield from [widen(batch)] * 2
        raise ZeroDivisionError

    monkeypatch.setattr(context, "target_max_block_size", 8 * MIB)
    monkeypatch.setattr(context.execution_options, "resource_limits", limits(48 * MIB))
    assert len(ids_of(rows(2, endless).limit(700).iter_batches())) == 700
    assert all_is_freed()
    batches = iter(rows(2, endless).iter_batches())
    assert ids_of([next(batches)]) and total()
    del batches
    assert all_is_freed()
    with pytest.raises(ZeroDivisionError):
        rows(2, fails).materialize()


def limits(nbytes):
    return ray.data.ExecutionResources.for_limits(object_store_memory=nbytes)


def test_a_slow_reader_holds_the_pipeline_back(context, monkeypatch):
    monkeypatch.setattr(context.execution_options, "resource_limits", limits(32 * MIB))
    counts = []
    for _ in rows(40, **on("a")).iter_batches(batch_size=None, prefetch_batches=0):
        # Time for the pipeline to run away, if it could.
        time.sleep(0.5 if len(counts) < 4 else 0)
        # Frees lag behind the reader, but what ran away would stay.
        assert eventually(lambda: total() < 20, PATIENCE)
        counts.append(total())
    assert len(counts) == 40 and max(counts) > 0


def test_blocks_count_against_their_tenant_and_the_rest_go_to_ray():
    def pipeline():
        dataset = rows(4).materialize()
        return stub_count(dataset), dataset

    results = ebbtide.ray.run_tenants(dict.fromkeys("ab", pipeline))
    assert [stubs for stubs, _ in results.values()] == [4, 2]
    assert [total(tenant=name) for name in ("a", "b", "default")] == [4, 2, 0]
    # The tenant has no room for copies on the reader's node either.
    filler = ebbtide.ray.put(np.ones(16 * MIB, "u1"), tenant="b")
    assert is_whole(results["b"][1].iter_batches(), 4) and total(tenant="b") == 3
    del filler


def test_blocks_wait_for_a_stalled_driver_and_end_with_a_killed_one(cluster, tmp_path):
    def stalls(batch, driver):
        if first_time(tmp_path / "stalled"):
            os.kill(driver, signal.SIGSTOP)
        return widen(batch)

    @ray.remote(num_cpus=0)
    class Driver:
        def start(self):
            ebbtide.ray.enable_data()
            return os.getpid()

        def run(self):
            # Without retries, a lost block cannot be made again.
            options = {"fn_args": [os.getpid()], "max_retries": 0, "max_calls": 1}
            self.dataset = rows(2, stalls, **options).materialize()
            return stub_count(self.dataset), is_whole(self.dataset.iter_batches(), 2)

    driver = Driver.remote()
    pid = ray.get(driver.start.remote())
    outcome = driver.run.remote()
    try:
        assert eventually(total, 2 * PATIENCE)
        assert not eventually(lambda: not total(), 6)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert ray.get(outcome) == (2, True) and total()
    os.kill(pid, signal.SIGKILL)


def test_a_worker_that_is_killed_between_two_blocks(context, monkeypatch, tmp_path):
    def dies(batch):
        for number, part in enumerate(np.split(batch["id"], 8)):
            yield widen({"id": part})
            if number == 3 and not (tmp_path / "killed").exists():
                while not (tmp_path / "read").exists():
                    time.sleep(0.02)
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(context, "target_max_block_size", MIB)
    monkeypatch.setattr(context, "_max_num_blocks_in_streaming_gen_buffer", None)
    bundles = rows(1, dies).iter_internal_ref_bundles()
    refs = list(next(bundles).block_refs)
    assert total()
    (tmp_path / "read").touch()
    refs += [ref for bundle in bundles for ref in bundle.block_refs]
    assert (tmp_path / "killed").exists()
    assert is_whole(ray.data.from_arrow_refs(refs).iter_batches(), 1)


def test_the_blocks_of_a_killed_agent_are_made_again(cluster, context, monkeypatch):
    monkeypatch.setattr(context.execution_options, "label_selector", {"ray-subcluster": "a"})
    pool = ActorPoolStrategy(size=1)
    pooled = rows(1).map_batches(Same, batch_size=None, compute=pool, num_cpus=0.5).materialize()
    shuffled = rows(2).sort("id").materialize()
    kill_agent(cluster.ids["a"])
    assert is_whole(pooled.iter_batches(), 1)
    passed_on = shuffled.map_batches(lambda batch: batch)
    assert is_whole(passed_on.iter_batches(), 2)


def test_a_block_that_cannot_be_made_again_is_an_error(cluster, tmp_path):
    def fickle(batch):
        return widen({"id": batch["id"][: 200 if first_time(tmp_path / "ran") else 100]})

    once = rows(1, max_retries=0, **on("a")).materialize()
    changing = rows(1, fickle, **on("a")).materialize()
    kill_agent(cluster.ids["a"])
    with pytest.raises(ebbtide.StoreGone, match=f"{cluster.ids['a'][:8]}.*cannot be run again"):
        once.take_all()
    with pytest.raises(ray.exceptions.ObjectLostError, match="another block"):
        changing.map_batches(widen).materialize()


def test_a_killed_node(cluster):
    labels = {"ray-subcluster": "late"}
    node = add_node(cluster, num_cpus=2, object_store_memory=80 * MIB, labels=labels)
    # Until the scheduler has heard of the node, a soft affinity sends tasks elsewhere.
    ray.get(ray.remote(**on("late"))(lambda: None).remote())
    there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.node_id, soft=True)
    dataset = rows(4, scheduling_strategy=there).materialize()
    assert ebbtide.ray.stats()[node.node_id]["default"]["objects"] == 4
    # Ray rebuilds two blocks. It sees no need to for these, whose stubs it then has elsewhere.
    ray.wait(refs_of(dataset)[:2], num_returns=2, fetch_local=True)
    cluster.remove_node(node, allow_graceful=False)
    assert is_whole(dataset.iter_batches(), 4)


def test_awaiting_a_block_is_refused_rather_than_stuck():
    [ref] = refs_of(rows(1).materialize())
    with pytest.raises(ebbtide.StoreGone, match="to_thread"):
        ref.future().result(PATIENCE)
    assert ray.get(ref).num_rows == BLOCK_ROWS


def test_a_ray_without_the_internals_is_named(monkeypatch):
    monkeypatch.delattr(ray.ObjectRefGenerator, "_next_sync")
    with pytest.raises(ebbtide.Error, match=f"_next_sync, which Ray {ray.__version__} does not"):
        ebbtide.ray.enable_data()


def test_one_call_is_enough_and_the_job_may_end_with_blocks_in_hand(cluster):
    source = """
        import sys, threading, ray, ray.data, ebbtide.ray
        ray.init(sys.argv[1], log_to_driver=False)
        ebbtide.ray.enable_data()
        dataset = ray.data.range(1 << 20, override_num_blocks=1).materialize()
        [store] = [node["default"] for node in ebbtide.ray.stats().values()]
        assert store["objects"] == 1
        ray.shutdown()
        assert "ebbtide-ledger" not in [thread.name for thread in threading.enumerate()]
        print(store["keeper_pid"])
    """
    keeper = int(python(source, cluster.address).stdout.split()[-1])
    assert eventually(lambda: not is_running(keeper), PATIENCE)
