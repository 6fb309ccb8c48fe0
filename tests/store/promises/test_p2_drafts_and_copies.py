"""P2 around a draft that is open at a fork, and a source that changes during its copy."""

import contextlib
import os
import threading

import numpy as np
import pytest

import ebbtide
from support import MIB, PATIENCE, eventually, keeper_of, kernel_bytes


@pytest.mark.parametrize("child_lives_on", [True, False])
@pytest.mark.parametrize("dtype", ["u1", "U1"])
def test_a_child_keeps_a_draft_as_it_was(store, fork, child_lives_on, dtype):
    draft = store.create(MIB, dtype)
    draft.array[:] = 1
    before = draft.array.tobytes()

    def child():
        yield
        assert draft.array.tobytes() == before

    actor = fork(child)
    actor.step()
    draft.array[::2] = 2
    expected = draft.array.tobytes()
    if not child_lives_on:
        actor.finish()
        assert eventually(lambda: store.stats()["members"] == 1, PATIENCE)
    assert store.get(draft.seal()).tobytes() == expected
    if child_lives_on:
        actor.finish()


@pytest.fixture
def tenant(node):
    node.write("16MiB", a={"uids": [os.geteuid()]})
    with node.running():
        yield ebbtide.connect(node.socket("a"))


def test_a_draft_survives_a_refused_name(tenant):
    store = tenant
    draft = store.create(MIB, np.uint8)
    with contextlib.suppress(ebbtide.StoreFull):
        for number in range(10_000):
            store.put(b"", name=f"{number:01000}", timeout=0)
    with pytest.raises(ebbtide.StoreFull):
        draft.seal(name="x" * 1000)
    draft.array[:] = 7
    store.delete(f"{0:01000}")
    draft.seal(name="x" * 1000)
    assert (store.get("x" * 1000) == 7).all()


def test_an_array_that_another_thread_resizes_is_stored_whole_or_refused(store):
    array, is_done = np.full(64 * MIB, 7, np.uint8), threading.Event()

    def resize():
        while not is_done.wait(0.001):
            with contextlib.suppress(ValueError):
                array.resize(64 * MIB + 4096 * (len(array) == 64 * MIB), refcheck=False)

    thread = threading.Thread(target=resize)
    thread.start()
    try:
        for _ in range(10):
            with contextlib.suppress(BufferError):
                assert (store.get(store.put(array))[: 64 * MIB] == 7).all()
    finally:
        is_done.set()
        thread.join()


def test_a_child_does_not_keep_what_another_thread_was_putting(store, fork):
    large, is_done = np.ones(128 * MIB, np.uint8), threading.Event()

    def keep_putting():
        while not is_done.is_set():
            store.put(large)

    def child():
        yield

    thread = threading.Thread(target=keep_putting)
    thread.start()
    assert eventually(lambda: store.stats()["live_bytes"] > 128 * MIB, PATIENCE)
    fork(child).step()
    is_done.set()
    thread.join()
    keeper = keeper_of(store)
    store.trim()
    assert eventually(lambda: kernel_bytes(keeper) < 16 * MIB, PATIENCE)
