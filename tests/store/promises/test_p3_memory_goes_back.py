"""P3: after a burst, the kernel holds the live objects and 8 MiB, and nobody has to ask."""

import mmap
import time

import numpy as np

import ebbtide
from patterns import is_pattern, pattern
from support import ALLOWANCE_BYTES, GIB, KIB, MIB, eventually, keeper_of, kernel_bytes


def assert_goes_back(keeper, live_bytes=0):
    """Looks only at the kernel, since asking the store would prompt it."""
    seconds = 5 + kernel_bytes(keeper) / GIB
    eventually(lambda: kernel_bytes(keeper) <= live_bytes + ALLOWANCE_BYTES, seconds)
    assert kernel_bytes(keeper) <= live_bytes + ALLOWANCE_BYTES


def burst(store, count, nbytes):
    block = np.ones(nbytes, np.uint8)
    return [store.put(block) for _ in range(count)]


def test_a_burst_goes_back_while_its_producer_idles(store):
    keeper = keeper_of(store)
    refs = burst(store, 2, 64 * MIB) + burst(store, 128, MIB) + burst(store, 2000, 20 * KIB)
    assert kernel_bytes(keeper) > 256 * MIB
    del refs
    assert_goes_back(keeper)


def test_the_gaps_between_live_objects_go_back():
    store = ebbtide.connect(limit="3GiB")
    keeper = keeper_of(store)
    refs = [store.put(pattern(seed, MIB)) for seed in range(2048)]
    assert kernel_bytes(keeper) > 2 * GIB
    refs = refs[::16]
    assert_goes_back(keeper, len(refs) * (MIB + mmap.PAGESIZE))
    assert all(is_pattern(store.get(ref), 16 * number) for number, ref in enumerate(refs))


def test_the_table_goes_back_after_a_burst_of_small_objects(store):
    keeper = keeper_of(store)
    refs = [store.put(b"small") for _ in range(500_000)]
    assert store.stats()["bookkeeping_bytes"] > 2 * ALLOWANCE_BYTES
    del refs
    assert_goes_back(keeper)


def test_a_stopped_client_cannot_prevent_it(store, fork):
    def produce():
        kept = store.put(pattern(1, MIB))
        burst(store, 100, MIB)
        yield
        assert is_pattern(store.get(kept), 1)
        # Its notes of blocks to recycle are all void by now.
        refs = [store.put(pattern(seed, MIB)) for seed in range(100)]
        assert all(is_pattern(store.get(ref), seed) for seed, ref in enumerate(refs))

    keeper, producer = keeper_of(store), fork(produce)
    producer.step()
    producer.stop()
    assert_goes_back(keeper, MIB)
    producer.resume()
    producer.finish()


def test_a_small_object_does_not_keep_the_large_block_that_it_recycled(store):
    keeper = keeper_of(store)
    burst(store, 1, 100 * MIB)
    ref = store.put(pattern(1, 60 * MIB))
    assert_goes_back(keeper, 60 * MIB)
    assert is_pattern(store.get(ref), 1)


def test_every_way_of_letting_go_counts(store):
    keeper, block = keeper_of(store), np.ones(16 * MIB, np.uint8)
    drained, abandoned = ebbtide.Queue(store=store), ebbtide.Queue(store=store)
    for value in [block, {"inside": block}, store.put(block)]:
        drained.put(value)
        drained.get()
        abandoned.put(value)
    del abandoned, value
    store.put([store.put([store.put(block)])])
    store.put(block, name="expires", ttl=0)
    store.put(block, name="replaced")
    store.put(None, name="replaced")
    store.get(store.put(block), writable=True)[:] = 2
    store.create(16 * MIB, "uint8")
    assert_goes_back(keeper)


def test_an_explicit_retention_keeps_memory_warm_until_a_trim():
    store = ebbtide.connect(retain="10min")
    keeper = keeper_of(store)
    burst(store, 64, MIB)
    time.sleep(3)
    assert kernel_bytes(keeper) >= 64 * MIB
    store.trim()
    assert kernel_bytes(keeper) < MIB
