"""P2: a view never changes behind its holder, and a stale ref never yields other bytes."""

import ctypes
import faulthandler
import pickle
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from patterns import churn, is_pattern, pattern
from support import (
    ALLOWANCE_BYTES,
    KIB,
    MIB,
    PATIENCE,
    eventually,
    keeper_of,
    kernel_bytes,
    kill_keeper,
    need_modules,
    python,
)

PROGRAMS = Path(__file__).with_name("programs")
sizes = pytest.mark.parametrize("nbytes", [128, 40 * KIB, 4 * MIB])


@sizes
@pytest.mark.parametrize("writable", [False, True])
def test_a_view_outlasts_its_ref_its_name_and_a_trim(store, nbytes, writable):
    store.put(pattern(1, nbytes), name="name")
    replaced = store.get("name", writable=writable)
    store.put(pattern(2, nbytes), name="name")
    deleted = store.get("name", writable=writable)
    store.delete("name")
    churn(store, nbytes)
    assert is_pattern(replaced, 1) and is_pattern(deleted, 2)


def test_a_slice_outlasts_the_connection_and_is_freed_with_the_last_view(served, fork):
    churner = fork(lambda: churn(ebbtide.connect(served), 16 * MIB))
    with ebbtide.connect(served) as store:
        keeper = keeper_of(store)
        piece = store.get(store.put(pattern(1, 16 * MIB)))[1000:2000]
    churner.finish()
    assert np.array_equal(piece, pattern(1, 16 * MIB)[1000:2000])
    del piece
    assert eventually(lambda: kernel_bytes(keeper) <= ALLOWANCE_BYTES, PATIENCE)


@sizes
def test_a_view_outlasts_its_writer(store, fork, nbytes):
    def write():
        ref = store.put(pattern(1, nbytes))
        yield ref

    writer = fork(write)
    view = store.get(writer.step())
    writer.kill()
    churn(store, nbytes)
    assert is_pattern(view, 1)


def test_views_outlast_the_keeper_and_calls_say_that_it_has_gone(store):
    ref = store.put(pattern(1, MIB), name="name")
    views = [store.get(ref), store.get(ref, writable=True)]
    draft, queue = store.create(8), ebbtide.Queue(store=store)
    store.put(b"leaves a block to recycle")
    kill_keeper(store)
    for call in [
        lambda: store.put(b"leaves a block to recycle"),
        lambda: store.get(ref),
        lambda: store.get("name"),
        lambda: store.create(8),
        lambda: store.delete("name"),
        lambda: queue.put(1),
        *(queue.get, draft.seal, store.names, store.stats, store.trim),
    ]:
        with pytest.raises(ebbtide.StoreGone):
            call()
    store.close()
    assert all(is_pattern(view, 1) for view in views)


@sizes
def test_a_stale_ref_is_gone_even_when_its_block_is_reused(store, nbytes):
    stale = []
    for seed in range(50):
        ref = store.put(pattern(seed, nbytes))
        for old in stale:
            with pytest.raises(ebbtide.ObjectGone):
                store.get(pickle.loads(old))
        stale.append(pickle.dumps(ref))
        del ref


@sizes
def test_numpy_refuses_to_write_a_view(store, nbytes):
    view = store.get(store.put(pattern(1, nbytes)))
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True


@sizes
def test_writes_to_a_writable_view_stay_private(store, nbytes):
    ref = store.put({"a": pattern(1, nbytes)})
    first, second = (store.get(ref, writable=True)["a"] for _ in range(2))
    first[:] = 0
    assert not first.any() and is_pattern(second, 1) and is_pattern(store.get(ref)["a"], 1)


@sizes
def test_writes_to_a_fetched_tensor_stay_private(store, nbytes):
    need_modules("torch")
    import torch

    ref = store.put(torch.from_numpy(np.ones(nbytes, np.uint8)))
    changed = store.get(ref)
    changed.numpy()[:] = 2
    assert (changed.numpy() == 2).all() and (store.get(ref).numpy() == 1).all()


@sizes
def test_code_that_ignores_the_flag_faults_in_its_own_process(store, fork, nbytes):
    ref = store.put(pattern(1, nbytes))

    def scribble():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.memset(store.get(ref).ctypes.data, 0, 8)

    assert fork(scribble).begin().wait() == -signal.SIGSEGV
    assert is_pattern(store.get(ref), 1)


def received(store, value):
    queue = ebbtide.Queue(store=store)
    queue.put(value)
    return queue.get()


HOLDS = {
    "view": lambda store, value: store.get(store.put(value)),
    "writable view": lambda store, value: store.get(store.put(value), writable=True),
    "message": received,
    "array in a message": lambda store, value: received(store, [value])[0],
}


@sizes
@pytest.mark.parametrize("kind", HOLDS)
def test_what_a_child_inherits_outlasts_the_parents_hold(store, fork, kind, nbytes):
    held = [HOLDS[kind](store, pattern(1, nbytes))]
    child = fork(lambda: is_pattern(held[0], 1))
    held.clear()
    churn(store, nbytes)
    assert child.finish()


@sizes
@pytest.mark.parametrize("kind", HOLDS)
def test_what_a_parent_holds_outlasts_the_childs_hold(store, fork, kind, nbytes):
    held = [HOLDS[kind](store, pattern(1, nbytes))]
    fork(lambda: (held.clear(), churn(store, nbytes))).finish()
    churn(store, nbytes)
    assert is_pattern(held[0], 1)


@sizes
@pytest.mark.parametrize("kind", list(HOLDS)[1:])
def test_writable_arrays_part_at_a_fork_as_the_heap_does(store, fork, kind, nbytes):
    held = [HOLDS[kind](store, np.zeros(nbytes, np.uint8))]
    held[0][:] = 1

    def check_and_write():
        assert (held[0] == 1).all()
        held[0][:] = 3

    child = fork(check_and_write)
    held[0][: nbytes // 2] = 2
    child.finish()
    assert (held[0][: nbytes // 2] == 2).all() and (held[0][nbytes // 2 :] == 1).all()
    # The pages must be shared again when the block is next written.
    held.clear()
    refs = [store.put(pattern(seed, nbytes)) for seed in range(4)]
    assert all(is_pattern(store.get(ref), seed) for seed, ref in enumerate(refs))


@sizes
def test_a_child_cannot_write_or_seal_its_parents_draft(store, fork, nbytes):
    draft = store.create(nbytes, "uint8")
    draft.array[:] = 1

    def write():
        draft.array[:] = 2
        with pytest.raises(ebbtide.InvalidInput, match="process that created it"):
            draft.seal()

    child = fork(write)
    draft.array[0] = 1
    view = store.get(draft.seal())
    child.finish()
    assert (view == 1).all()


def test_children_put_and_exit_and_the_parent_reads_it_all(store, fork):
    own = store.get(store.put(pattern(99, MIB)))

    def put(seed):
        store.put(pattern(seed, MIB), name=str(seed))

    for child in [fork(put, seed).begin() for seed in range(8)]:
        child.result()
        child.wait()
    churn(store, MIB)
    assert all(is_pattern(store.get(str(seed)), seed) for seed in range(8))
    assert is_pattern(own, 99)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forking_while_other_threads_use_the_store(store, fork):
    latest, is_done = {}, threading.Event()

    def work(kind, nbytes):
        while not is_done.is_set():
            latest[kind] = HOLDS[kind](store, pattern(len(kind), nbytes))
            store.trim()

    def check():
        churn(store, 40 * KIB, MIB)
        return all(is_pattern(array, len(kind)) for kind, array in latest.items())

    with ThreadPoolExecutor(len(HOLDS)) as threads:
        workers = list(map(threads.submit, [work] * 4, HOLDS, [40 * KIB, MIB, MIB, MIB]))
        try:
            assert all(fork(check).finish() for _ in range(30))
        finally:
            is_done.set()
    assert [worker.result() for worker in workers] and check()


@pytest.mark.parametrize("reuses_the_numbers", [False, True])
def test_a_process_that_closes_its_descriptors_keeps_its_views(tmp_path, reuses_the_numbers):
    python(PROGRAMS / "close_descriptors.py", tmp_path / "own", 20 * reuses_the_numbers)


def test_a_fork_keeps_writes_apart_even_when_the_store_is_out_of_reach():
    python(PROGRAMS / "fork_out_of_reach.py")
