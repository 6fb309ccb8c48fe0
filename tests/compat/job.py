"""A job that uses every part of a store, checks each byte, and watches the memory go back."""

import multiprocessing
import os
import signal

import numpy as np

import ebbtide
from patterns import is_pattern, pattern
from support import ALLOWANCE_BYTES, KIB, MIB, PATIENCE, eventually, keeper_of, kernel_bytes

SIZES = [64, 5 * KIB, 100 * KIB, MIB, 5 * MIB] * 4


def produce(queue):
    for seed, nbytes in enumerate(SIZES):
        queue.put({"seed": seed, "batch": pattern(seed, nbytes)}, timeout=PATIENCE)


def die_holding(queue):
    _held = ebbtide.put(pattern(1, 16 * MIB)), ebbtide.connect().create(16 * MIB, "uint8")
    queue.put(pattern(2, MIB))
    os.kill(os.getpid(), signal.SIGKILL)


def scribble(*arrays):
    for array in arrays:
        array[:] = 0


def in_child(method, target, *arguments):
    child = multiprocessing.get_context(method).Process(target=target, args=arguments)
    child.start()
    return child


def finish(child):
    child.join()
    return child.exitcode


def pass_batches():
    queue = ebbtide.Queue(maxsize=4)
    producers = [in_child(method, produce, queue) for method in ("fork", "spawn")]
    messages = [queue.get(timeout=PATIENCE) for _ in SIZES * len(producers)]
    assert [finish(producer) for producer in producers] == [0, 0]
    assert sorted(message["seed"] for message in messages) == sorted([*range(len(SIZES))] * 2)
    for message in messages:
        assert np.array_equal(message["batch"], pattern(message["seed"], SIZES[message["seed"]]))

    assert finish(in_child("fork", die_holding, queue)) == -signal.SIGKILL
    received = queue.get(timeout=PATIENCE)
    assert finish(in_child("fork", scribble, received)) == 0
    assert is_pattern(received, 2)


def keep_objects(store, keeper):
    views = [store.get(store.put(pattern(seed, 70 * KIB)), writable=True) for seed in range(300)]
    assert all(is_pattern(view, seed) for seed, view in enumerate(views))
    scribble(store.get("kept", writable=True))

    draft = store.create(64 * MIB, "uint8")
    assert kernel_bytes(keeper) >= 64 * MIB + len(views) * 70 * KIB
    draft.array[:] = 7
    assert (store.get(draft.seal()) == 7).all()

    try:
        store.create(1 << 45, "uint8", timeout=0)
    except ebbtide.StoreFull:
        return
    raise AssertionError("32 TiB fitted")


def main():
    store = ebbtide.connect()
    keeper = keeper_of(store)
    kept = store.get_or_put("kept", lambda: pattern(3, MIB))
    pass_batches()
    keep_objects(store, keeper)
    eventually(lambda: kernel_bytes(keeper) <= MIB + ALLOWANCE_BYTES, PATIENCE)
    assert kernel_bytes(keeper) <= MIB + ALLOWANCE_BYTES, store.stats()
    assert is_pattern(kept, 3)
    print("checked")


if __name__ == "__main__":
    main()
