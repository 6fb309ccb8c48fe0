"""`ebbtide.SharedList`, held to the behaviour of a list."""

import collections.abc
import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ebbtide
from patterns import churn, is_pattern, pattern
from support import MIB, PATIENCE, eventually, kill_keeper, python

PROGRAMS = Path(__file__).with_name("programs")
leaves = st.one_of(
    st.text(st.characters(exclude_categories=())), st.binary(), st.integers(), st.none()
)
items = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@settings(max_examples=60, deadline=None)
@given(st.lists(items, max_size=8), st.slices(10))
def test_it_reads_as_the_list_that_it_was_made_from(wanted, part):
    shared = ebbtide.SharedList(iter(wanted))
    assert (len(shared), list(shared), shared[part]) == (len(wanted), wanted, wanted[part])
    assert [shared[i] for i in range(-len(wanted), 0)] == wanted
    assert list(reversed(shared)) == wanted[::-1]


def test_it_is_a_read_only_sequence(store):
    class Name(str):
        pass

    shared = ebbtide.SharedList(["a", b"a", np.str_("a"), {"x": 1}, "\udcff"], store=store)
    assert isinstance(shared, collections.abc.Sequence)
    assert [type(item) for item in shared] == [str, bytes, np.str_, dict, str]
    assert (shared.index(b"a"), "b" in shared, shared[np.int64(4)]) == (1, False, "\udcff")
    shared[3]["x"] = 2
    assert shared[3] == {"x": 1} and copy.deepcopy(shared) is shared
    for index in (5, -6, 1 << 70):
        with pytest.raises(IndexError):
            shared[index]
    with pytest.raises(TypeError):
        shared["0"]
    with pytest.raises(TypeError):
        shared[0] = "b"
    with pytest.raises((AttributeError, pickle.PicklingError), match="Name"):
        ebbtide.SharedList([Name()], store=store)


def test_items_of_any_size_span_chunks(store):
    wanted = [bytes([n]) * size for n, size in enumerate([0, 5 * MIB, 1, MIB, MIB, MIB, 0])]
    assert list(ebbtide.SharedList(wanted, store=store)) == wanted


def test_it_is_freed_with_its_last_user_and_a_failed_one_leaves_nothing(store):
    def failing():
        yield from [bytes(MIB)] * 9
        raise OSError("the disk has gone")

    with pytest.raises(OSError, match="disk"):
        ebbtide.SharedList(failing(), store=store)
    with pytest.raises(ebbtide.StoreFull):
        ebbtide.SharedList([bytes(MIB), bytes(600 * MIB)], store=store)
    shared = ebbtide.SharedList(map(str, range(1000)), store=store)
    del shared
    assert store.stats()["objects"] == 0


def test_it_keeps_its_records_refs_alive_and_outlasts_its_store():
    store = ebbtide.connect(limit="64MiB")
    shared = ebbtide.SharedList(({"x": store.put(pattern(n, MIB))} for n in range(3)), store=store)
    names = ebbtide.SharedList("abc", store=store)
    churn(store, MIB)
    assert all(is_pattern(store.get(record["x"]), n) for n, record in enumerate(shared))
    kill_keeper(store)
    store.close()
    assert list(names) == ["a", "b", "c"]


def test_it_is_stored_and_queued_by_reference_and_pickled_by_value(store):
    wanted = [bytes([n]) * MIB for n in range(20)]
    shared, queue = ebbtide.SharedList(wanted, store=store), ebbtide.Queue(store=store)
    store.put({"paths": shared}, name="index")
    queue.put(shared)
    saved = pickle.dumps(shared)
    del shared
    copies = [store.get("index")["paths"], queue.get()]
    assert store.stats()["live_bytes"] < 21 * MIB
    assert [list(each) for each in [*copies, pickle.loads(saved)]] == [wanted] * 3
    assert len(saved) > 20 * MIB


class Scaled(ebbtide.SharedList):
    def __getitem__(self, index):
        return self.factor * super().__getitem__(index)


def test_a_subclass_reads_the_same_however_it_travels(store):
    scaled, queue = Scaled([1, 2, 3], store=store), ebbtide.Queue(store=store)
    scaled.factor = 10
    queue.put(scaled)
    with ebbtide.connect(limit="16MiB") as other:
        stored = [each.get(each.put(scaled)) for each in (store, other)]
    for each in [*stored, queue.get(), pickle.loads(pickle.dumps(scaled))]:
        assert type(each) is Scaled and list(each) == [10, 20, 30]


def test_another_store_gets_a_copy_of_its_own(store):
    wanted = [bytes([n]) * MIB for n in range(5)]
    other = ebbtide.connect(limit="32MiB")
    shared = ebbtide.SharedList(wanted, store=other)
    store.get_or_put("index", lambda: [shared, shared])
    kill_keeper(other)
    first, second = store.get("index")
    assert first is second and list(first) == wanted
    assert 5 * MIB < store.stats()["live_bytes"] < 6 * MIB
    del first, second
    store.delete("index")
    assert eventually(lambda: store.stats()["objects"] == 0, PATIENCE)


def test_a_store_without_room_for_the_copy_keeps_none_of_it(store):
    shared = ebbtide.SharedList([bytes(MIB)] * 20, store=store)
    with ebbtide.connect(limit="8MiB") as small:
        with pytest.raises(ebbtide.StoreFull):
            small.put(shared, name="index", timeout=0)
        assert eventually(lambda: small.stats()["objects"] == 0, PATIENCE)


def test_building_it_makes_no_second_copy():
    count, growth = map(int, python(PROGRAMS / "build_a_shared_list.py").stdout.split())
    assert count == 100_000 and growth < 10 * MIB
