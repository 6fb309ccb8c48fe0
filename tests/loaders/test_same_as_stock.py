"""P7: each program gives the same results with and without `ebbtide run`."""

import functools
import json
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, boxed, need, need_modules, run

PROGRAMS = Path(__file__).with_name("programs")
OLDEST = Path(sys.prefix) / "oldest"
METHODS = ["fork", "spawn", "forkserver"]

POOLS = [
    *(f"{way}_{method}" for way in ("pool", "executor") for method in METHODS),
    *(f"{way}_{method}" for way in ("Queue", "SimpleQueue", "JoinableQueue") for method in METHODS),
    "workers_are_replaced_and_a_closed_pool_ends",
    "writes_after_a_fork_stay_private",
    "pickling_errors_reach_the_caller",
    "joblib_arguments_and_results",
    "joblib_large_arguments",
]
POOLS_OFF_THE_STORE = [
    "sender_exits_before_the_receiver_reads",
    "a_connection_gets_the_bytes_themselves",
    "joblib_writable_memmaps",
]
TORCH = [
    *(f"persistent_{method}" for method in METHODS),
    "generated_batches",
    "iterable_dataset",
    "several_loaders_at_once",
    "out_of_order",
    "aliases_stay_aliased",
    "slices_of_a_large_tensor",
    "unusual_tensors",
    "edits_in_place_and_kept_batches",
    "a_forked_child_keeps_its_batch",
    "worker_raises",
    "worker_dies",
    "a_batch_can_be_shared",
]
TORCH_OFF_THE_STORE = ["a_tensor_through_a_queue_is_shared", "hogwild"]
KINDS = [
    *(
        f"{kind}_{strategy}"
        for kind in (
            "subclasses",
            "collated_subclasses",
            "built_in_shared_memory",
            "sparse_and_nested",
        )
        for strategy in ("file_descriptor", "file_system")
    ),
    "values_multiprocessing",
    "values_multiprocess",
]
LIBRARIES = [
    *(
        f"{kind}_{strategy}"
        for kind in ("images", "detection", "monai", "geometric")
        for strategy in ("file_descriptor", "file_system")
    ),
    "pandas",
    "polars",
]
# Their libraries copy what they unpickle.
LIBRARIES_THAT_COPY = ["pictures", "dask_processes"]
GRAIN = [
    "dataset_with_state",
    "loader_with_state",
    "generated_batches",
    "a_source_that_reuses_its_arrays",
]


@functools.cache
def results(program, way, releases="newest"):
    environment = {"LOADER_CLASS": "1"} if way == "class" else {}
    if releases == "oldest":
        need(OLDEST.exists(), "the oldest releases, which `make test-loaders` installs")
        environment["PYTHONPATH"] = str(OLDEST)
    prefix = [EBBTIDE, "run", "--"] if way == "run" else []
    finished = run([*boxed(), *prefix, sys.executable, PROGRAMS / program], env=environment)
    assert "ebbtide:" not in finished.stderr
    return json.loads(finished.stdout)


def check(program, name, uses_store, way="run", releases="newest"):
    stock, ours = results(program, "stock", releases)[name], results(program, way, releases)[name]
    assert stock["result"] is not None
    assert ours["result"] == stock["result"]
    assert (stock["in_store"], ours["in_store"]) == (False, uses_store)


@pytest.mark.parametrize("name", POOLS + POOLS_OFF_THE_STORE)
def test_pools_and_queues(name):
    need_modules("joblib")
    check("pools.py", name, name in POOLS)


@pytest.mark.parametrize("name", TORCH + TORCH_OFF_THE_STORE)
@pytest.mark.parametrize("releases", ["newest", "oldest"])
def test_torch(name, releases):
    need_modules("torch")
    check("torch_loaders.py", name, name in TORCH, releases=releases)


@pytest.mark.parametrize("name", TORCH + TORCH_OFF_THE_STORE)
def test_our_loader_class_with_no_patching(name):
    need_modules("torch")
    check("torch_loaders.py", name, name in TORCH, way="class")


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("releases", ["newest", "oldest"])
def test_other_kinds_of_batch(name, releases):
    need_modules("torch", "pyarrow", "multiprocess", "ml_dtypes")
    check("kinds.py", name, True, releases=releases)


@pytest.mark.parametrize("name", LIBRARIES + LIBRARIES_THAT_COPY)
def test_real_libraries(name):
    need_modules("torchvision", "monai", "torch_geometric", "pandas", "polars", "dask")
    check("libraries.py", name, name in LIBRARIES)


@pytest.mark.parametrize("name", [name for name in LIBRARIES if "_file_" in name])
def test_real_libraries_with_our_loader_class(name):
    need_modules("torchvision", "monai", "torch_geometric", "pandas", "polars", "dask")
    check("libraries.py", name, True, way="class")


@pytest.mark.parametrize("name", ["generated_calls", "built_in_place", "results_behave_as_usual"])
@pytest.mark.parametrize("way", ["run", "class"])
def test_a_collate_function_that_joins_its_samples(name, way):
    need_modules("torch")
    check("joining.py", name, True, way=way)


@pytest.mark.parametrize("name", GRAIN)
@pytest.mark.parametrize("releases", ["newest", "oldest"])
def test_grain(name, releases):
    need_modules("grain")
    check("grain_loaders.py", name, True, releases=releases)


@functools.cache
def weights(stack, way):
    """For each rank, the digests that it printed and whether it saw the store."""
    launcher = [sys.executable]
    if stack == "distributed":
        launcher += ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    prefix = [EBBTIDE, "run", "--"] if way == "run" else []
    environment = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    environment |= {"LOADER_CLASS": "1"} if way == "class" else {}
    finished = run([*boxed(), *prefix, *launcher, PROGRAMS / "trainers.py", stack], env=environment)
    lines = sorted(line for line in finished.stdout.splitlines() if line.startswith("weights"))
    return [line.rsplit(" ", 1) for line in lines]


@pytest.mark.parametrize(
    ("stack", "way", "ranks", "modules"),
    [
        ("distributed", "run", 2, ["torch"]),
        ("stateful", "run", 1, ["torchdata"]),
        ("lightning", "run", 2, ["lightning"]),
        ("lightning", "class", 2, ["lightning"]),
        ("hugging_face", "run", 1, ["transformers", "datasets", "accelerate"]),
    ],
)
def test_training_ends_with_the_same_weights(stack, way, ranks, modules):
    need_modules(*modules)
    stock, ours = weights(stack, "stock"), weights(stack, way)
    assert len(stock) == ranks
    assert ours == [[digests, "True"] for digests, _ in stock]
