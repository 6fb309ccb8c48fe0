"""Arrays that are born in the store behave as any others, and are sent without a copy."""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import ebbtide
import ebbtide.numpy
from patterns import churn, is_pattern, pattern
from support import (
    ALLOWANCE_BYTES,
    EBBTIDE,
    KIB,
    MIB,
    eventually,
    is_in_store,
    keeper_of,
    kernel_bytes,
    kill_keeper,
    python,
    run,
)

PROGRAMS = Path(__file__).with_name("programs")
# Above the highest threshold, which other tests may have raised.
LARGE = 32 * MIB


def born_in(store, seed=1):
    with ebbtide.numpy.allocator(store):
        array = pattern(seed, LARGE)
    assert is_in_store(array.ctypes.data) and array.flags.owndata and array.flags.writeable
    return array


def by_put(store):
    return lambda array: store.get(store.put(array), writable=True)


def by_queue(store, wrap=lambda array: array, unwrap=lambda value: value):
    queue = ebbtide.Queue(store=store)
    return lambda array: queue.put(wrap(array)) or unwrap(queue.get())


def inside_a_message(store):
    return by_queue(store, lambda array: {"x": array}, lambda value: value["x"])


ways = pytest.mark.parametrize("way", [by_put, by_queue, inside_a_message])


def test_only_large_arrays_of_this_thread_and_this_block_are_in_the_store(store):
    others = []
    with ebbtide.numpy.allocator(store):
        others.append(np.ones(512 * KIB, np.uint8))
        thread = threading.Thread(target=lambda: others.append(np.ones(LARGE, np.uint8)))
        thread.start()
        thread.join()
    others.append(np.ones(LARGE, np.uint8))
    assert [is_in_store(array.ctypes.data) for array in others] == [False] * 3


@ways
def test_sending_copies_nothing_and_later_writes_stay_private(store, way):
    array = born_in(store)
    received = way(store)(array)
    assert kernel_bytes(keeper_of(store)) < LARGE + ALLOWANCE_BYTES
    array[:100] = 0
    assert is_pattern(received, 1)
    received[-100:] = 0
    assert np.array_equal(array[100:], pattern(1, LARGE)[100:]) and not array[:100].any()


@ways
def test_a_second_send_has_the_later_writes(store, way):
    array, send = born_in(store), way(store)
    first = send(array)
    array[:] = pattern(2, LARGE)
    second = send(array)
    del array
    churn(store, LARGE)
    assert is_pattern(first, 1) and is_pattern(second, 2)


@ways
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.reshape(64, -1).T,
        lambda a: a.view("f4"),
        lambda a: a.view(">u2"),
        lambda a: a[:-1],
        lambda a: a[1:],
        lambda a: a[::-1],
    ],
)
def test_views_arrive_as_themselves(store, way, view):
    sent = view(born_in(store))
    received = way(store)(sent)
    assert (received.dtype, received.shape) == (sent.dtype, sent.shape)
    assert received.tobytes() == sent.tobytes()


def test_writes_after_a_fork_stay_private_on_both_sides(store, fork):
    array = born_in(store)

    def child():
        yield is_pattern(array, 1)
        array[:] = pattern(3, LARGE)
        store.put(array, name="child")

    actor = fork(child)
    array[:] = pattern(2, LARGE)
    assert actor.step()
    actor.finish()
    assert is_pattern(array, 2) and is_pattern(store.get(store.put(array)), 2)
    assert is_pattern(store.get("child"), 3)


def test_a_recycled_block_is_zeroed_and_shared_again(store):
    store.put(born_in(store))
    with ebbtide.numpy.allocator(store):
        zeros = np.zeros(LARGE // 8, np.uint64)
    assert is_in_store(zeros.ctypes.data) and not zeros.any()
    zeros[:] = pattern(5, LARGE)
    assert is_pattern(store.get(store.put(zeros)), 5)


@pytest.mark.parametrize("length", [0, 10, LARGE // 4])
def test_resizing_keeps_the_contents(store, length):
    array = born_in(store)
    array.resize(length, refcheck=False)
    kept = min(length, LARGE // 8)
    assert np.array_equal(array[:kept], pattern(1, LARGE)[:kept]) and not array[kept:].any()
    assert store.stats()["live_bytes"] == 0


def test_memory_goes_back_with_the_array(store):
    arrays = [born_in(store) for _ in range(4)]
    assert kernel_bytes(keeper_of(store)) > 4 * LARGE
    del arrays
    assert eventually(lambda: kernel_bytes(keeper_of(store)) <= ALLOWANCE_BYTES, 5)


def test_a_full_or_dead_store_leaves_arrays_to_the_heap():
    store = ebbtide.connect(limit="48MiB")
    kept = born_in(store)
    with ebbtide.numpy.allocator(store):
        when_full = pattern(2, LARGE)
        kill_keeper(store)
        when_dead = pattern(3, LARGE)
        with pytest.raises(MemoryError):
            np.zeros(1 << 60, np.uint8)
    assert not is_in_store(when_full.ctypes.data) and not is_in_store(when_dead.ctypes.data)
    assert is_pattern(kept, 1) and is_pattern(when_full, 2) and is_pattern(when_dead, 3)


def test_the_threshold_follows_what_is_sent_and_the_exit_is_quiet():
    result = python(PROGRAMS / "allocator_threshold.py")
    assert (result.stdout, result.stderr) == ("True False True\n", "")


def test_a_pools_result_is_not_copied():
    result = run([EBBTIDE, "run", sys.executable, PROGRAMS / "allocator_in_a_pool.py"])
    theirs, ours, peak_mib = map(int, result.stdout.split())
    assert (theirs, ours) == (32, 64) and peak_mib < 40
