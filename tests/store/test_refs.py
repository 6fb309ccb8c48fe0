"""What keeps an object alive, and what does not."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest

import ebbtide
from patterns import churn
from support import PATIENCE, eventually, python


def object_count(store):
    return store.stats()["objects"]


def test_the_last_ref_or_view_frees_the_object(store):
    ref = store.put({"array": np.arange(9)})
    view = store.get(ref)["array"][2:]
    del ref
    assert object_count(store) == 1
    del view
    assert object_count(store) == 0


def test_refs_compare_and_hash_by_object(store):
    ref, other = store.put(1), store.put(1)
    twins = [copy.copy(ref), copy.deepcopy(ref), pickle.loads(pickle.dumps(ref))]
    assert {ref, other, *twins} == {ref, other} and ref != other and ref != 1


def test_a_ref_inside_an_object_keeps_its_own_alive(store):
    outer = store.put({"inner": store.put([store.put("innermost")])})
    churn(store, 100)
    inner = store.get(outer)["inner"]
    del outer
    assert object_count(store) == 2
    assert store.get(store.get(inner)[0]) == "innermost"
    del inner
    assert object_count(store) == 0


def test_an_object_may_contain_any_number_of_refs(store):
    outer = store.put([store.put(number) for number in range(10_000)])
    assert [store.get(ref) for ref in store.get(outer)] == list(range(10_000))
    del outer
    assert object_count(store) == 0


def test_a_long_chain_of_refs_is_freed(store):
    ref = None
    for _ in range(5000):
        ref = store.put(ref)
    del ref
    assert object_count(store) == 0


def test_a_plain_pickle_is_deterministic_and_keeps_nothing_alive(store, fork):
    ref = store.put("value")
    pickled = pickle.dumps(ref)
    assert pickled == pickle.dumps(ref) == fork(pickle.dumps, ref).finish()
    loaded = pickle.loads(pickled)
    del ref
    assert store.get(loaded) == "value"
    del loaded
    assert object_count(store) == 0
    with pytest.raises(ebbtide.ObjectGone):
        store.get(pickle.loads(pickled))


def test_a_plain_pickle_loads_in_an_unrelated_process(served):
    ref = ebbtide.connect(served).put("value")
    source = """
        import ebbtide, pickle, sys
        ref = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(ebbtide.connect(sys.argv[2]).get(ref))
    """
    assert python(source, pickle.dumps(ref).hex(), served).stdout == "value\n"


def test_a_plain_pickle_gives_an_outsider_no_way_into_a_private_store(store):
    ref = store.put("value")
    source = "import ebbtide, pickle, sys; ebbtide.get(pickle.loads(bytes.fromhex(sys.argv[1])))"
    assert "ObjectGone" in python(source, pickle.dumps(ref).hex(), check=False).stderr


@pytest.mark.parametrize("copies", [1, 3])
def test_a_ref_in_a_multiprocessing_pipe_outlasts_its_sender(store, fork, copies):
    reader, writer = multiprocessing.Pipe(duplex=False)

    def send():
        ref = store.put("value")
        for _ in range(copies):
            writer.send(ref)

    fork(send).finish()
    for _ in range(copies):
        churn(store, 100)
        assert store.get(reader.recv()) == "value"
    assert eventually(lambda: object_count(store) == 0, PATIENCE)


def test_a_ref_in_a_queue_of_another_store_outlasts_its_sender(store, fork):
    queue = ebbtide.Queue(store=ebbtide.connect(limit="16MiB"))
    fork(lambda: queue.put(store.put("value"))).finish()
    churn(store, 100)
    assert store.get(queue.get()) == "value"
    assert object_count(store) == 0
