"""P5: the store's figures are the kernel's, and its parts add up."""

import random

import numpy as np
import pytest

import ebbtide
from support import KIB, MIB, PARTS, PATIENCE, eventually, keeper_of, kernel_bytes

# The most that an object's header and alignment add.
HEADER_BYTES = 4 * KIB + 128


def balanced(store):
    """The figures at a moment when the kernel's stood still."""

    def at_rest():
        before = kernel_bytes(keeper)
        stats = store.stats()
        return before == kernel_bytes(keeper) == store.stats()["backed_bytes"] and (before, stats)

    keeper = keeper_of(store)
    backed, stats = eventually(at_rest, PATIENCE)
    assert backed == stats["backed_bytes"] == sum(stats[part] for part in PARTS), stats
    return stats


@pytest.fixture
def store():
    """Nothing expires, so the store is at rest whenever the test is."""
    with ebbtide.connect(limit="512MiB", retain="forever") as store:
        yield store


def test_a_new_store_holds_next_to_nothing(store):
    stats = balanced(store)
    assert stats["backed_bytes"] < 256 * KIB
    assert stats["limit_bytes"] == 512 * MIB
    assert stats["objects"] == stats["live_bytes"] == stats["spilled_bytes"] == 0


def test_memory_goes_from_live_to_warm_to_returned(store):
    ref = store.put(bytes(32 * MIB))
    live = balanced(store)
    assert 32 * MIB <= live["live_bytes"] <= 32 * MIB + HEADER_BYTES and live["objects"] == 1
    del ref
    warm = balanced(store)
    assert warm["live_bytes"] == warm["objects"] == 0 and warm["warm_bytes"] >= 32 * MIB
    store.trim()
    returned = balanced(store)
    assert returned["backed_bytes"] == returned["bookkeeping_bytes"]


def test_an_object_counts_once_however_many_hold_it(store, fork):
    ref = store.put(np.ones(MIB), name="name")
    before = balanced(store)
    _views = [store.get(ref), store.get("name", writable=True)]
    fork(lambda: None)
    after = balanced(store)
    assert (after["live_bytes"], after["objects"]) == (before["live_bytes"], 1)
    assert (after["members"], after["names"]) == (2, 1)


@pytest.mark.parametrize("seed", range(3))
def test_they_balance_through_any_mix_of_work(store, fork, seed):
    dice, held = random.Random(seed), []

    def put_some():
        sizes = [int(2 ** dice.uniform(0, 23)) for _ in range(30)]
        return [(store.put(bytes(nbytes)), nbytes) for nbytes in sizes]

    def put_and_wait():
        _held = put_some(), store.create(3 * MIB, "uint8")
        yield

    for _ in range(25):
        held = dice.sample(held, len(held) // 2) + put_some()
        if dice.random() < 0.3:
            other = fork(put_and_wait)
            other.step()
            balanced(store)
            other.kill()
        if dice.random() < 0.3:
            store.trim()
        stats, payload = balanced(store), sum(nbytes for _, nbytes in held)
        assert stats["objects"] == len(held)
        assert payload <= stats["live_bytes"] <= payload + len(held) * HEADER_BYTES


def test_the_figures_are_what_shmem_shows(cgroup, fork):
    def job():
        cgroup.enter()
        store = ebbtide.connect(retain="forever")
        refs = [store.put(bytes(nbytes)) for nbytes in [100, 100 * KIB, 5 * MIB] * 30]
        for dropped in [slice(0), slice(0, None, 2), slice(None)]:
            del refs[dropped]
            store.trim()
            backed = balanced(store)["backed_bytes"]
            assert eventually(lambda b=backed: abs(cgroup.shmem_bytes() - b) < MIB, PATIENCE)

    fork(job).finish()
