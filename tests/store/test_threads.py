"""Calls are thread-safe, release the GIL while they wait, and yield to Ctrl-C."""

import contextlib
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ebbtide
from actors import Actor
from patterns import is_pattern, pattern
from support import KIB, MIB, PATIENCE, eventually, keeper_of, python

PROGRAMS = Path(__file__).with_name("programs")


def test_threads_share_a_store_and_a_queue(store):
    queue, shared = ebbtide.Queue(8, store=store), store.put(pattern(0, MIB))

    def work(thread):
        for round in range(150):
            seed, nbytes = 1000 * thread + round, [64, 70 * KIB, 2 * MIB][round % 3]
            store.put(pattern(seed, nbytes), name=str(thread))
            queue.put(store.put([pattern(seed, nbytes)]))
            assert is_pattern(store.get(queue.get())[0])
            assert is_pattern(store.get(str(thread)), seed)
            assert is_pattern(store.get(shared, writable=True), 0)
        store.delete(str(thread))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert store.stats()["objects"] == 1


def test_a_draft_is_never_sealed_under_another_threads_array(store):
    def write(draft, barrier):
        barrier.wait()
        for value in range(1, 200):
            try:
                draft.array[:] = value
            except ebbtide.InvalidInput:
                return value - 1
        return 199

    with ThreadPoolExecutor(1) as threads:
        for _ in range(200):
            draft, barrier, ref = store.create(256 * KIB, "u1"), threading.Barrier(2), None
            draft.array[:] = 0
            last = threads.submit(write, draft, barrier)
            barrier.wait()
            while ref is None:
                with contextlib.suppress(BufferError):
                    ref = draft.seal()
            sealed = store.get(ref).copy()
            assert (sealed == last.result()).all()


def test_threads_read_shared_objects_while_others_collect_and_fork(store):
    items, shared = ebbtide.SharedList(range(100), store=store), store.put([pattern(1, MIB)])

    def work(thread):
        for round in range(100):
            assert items[round] == round and is_pattern(store.get(shared, writable=True)[0], 1)
            assert store.get_or_put(str(round), lambda round=round: round) == round
            if thread == 0 and round % 10 == 0:
                gc.collect()
                assert Actor(lambda: store.get(store.put(items[7]))).finish() == 7

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.fixture
def waits():
    """Each kind of wait, with what ends it."""
    store = ebbtide.connect(limit="16MiB")
    empty, full = ebbtide.Queue(store=store), ebbtide.Queue(1, store=store)
    full.put(0)
    store.put(bytes(10 * MIB), name="ballast")

    def make_room():
        store.delete("ballast")

    return store, {
        "name": (lambda: store.get("name", timeout=None), lambda: store.put(0, name="name")),
        "put": (lambda: store.put(bytes(10 * MIB), timeout=None), make_room),
        "create": (lambda: store.create(10 * MIB, "u1", timeout=None), make_room),
        "empty queue": (empty.get, lambda: empty.put(0)),
        "full queue": (lambda: full.put(0), full.get),
        "queue memory": (lambda: empty.put(bytes(10 * MIB), timeout=600), make_room),
    }


kinds = pytest.mark.parametrize(
    "kind", ["name", "put", "create", "empty queue", "full queue", "queue memory"]
)


@kinds
def test_another_thread_can_end_a_wait(waits, kind):
    wait, end = waits[1][kind]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(wait)
        time.sleep(0.15)
        assert not waiting.done()
        end()
        waiting.result(PATIENCE)


def interrupt(fork, wait):
    """Returns an actor that has been interrupted in `wait`, and whose next step tries it again."""

    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # From a timer, so that the signal cannot come before the `with`.
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.15)
            wait()
        yield
        wait()

    actor = fork(interrupted)
    actor.step()
    return actor


@kinds
def test_ctrl_c_ends_a_wait_and_leaves_the_store_usable(waits, fork, kind):
    wait, end = waits[1][kind]
    actor = interrupt(fork, wait)
    end()
    actor.finish()


def test_ctrl_c_ends_a_wait_for_a_stopped_keeper(store, fork):
    keeper = keeper_of(store)
    os.kill(keeper, signal.SIGSTOP)
    try:
        actor = interrupt(fork, store.stats)
    finally:
        os.kill(keeper, signal.SIGCONT)
    actor.finish()


@kinds
def test_a_signal_handler_may_use_the_store_during_a_wait(waits, fork, kind):
    wait, end = waits[1][kind]

    def handle():
        signal.signal(signal.SIGALRM, lambda *_: end())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        wait()

    fork(handle).finish()


def test_a_fork_waits_for_another_threads_import():
    assert python(PROGRAMS / "fork_during_import.py").stdout == "0\n"


def test_a_fork_during_another_threads_first_calls():
    for _ in range(3):
        python(PROGRAMS / "fork_during_first_calls.py")


@kinds
def test_a_child_forked_by_a_signal_handler_leaves_the_call_to_its_parent(waits, fork, kind):
    store, (wait, end) = waits[0], waits[1][kind]

    def waiter():
        parent, statuses = os.getpid(), []

        def handle(*_):
            if child := os.fork():
                statuses.append(os.waitpid(child, 0)[1])
                end()

        signal.signal(signal.SIGALRM, handle)
        yield
        try:
            wait()
        except ebbtide.Error as error:
            if os.getpid() == parent:
                raise
            os._exit(0 if "forked" in str(error) and store.get(store.put(7)) == 7 else 1)
        if os.getpid() != parent:
            os._exit(2)
        return statuses

    (actor := fork(waiter)).step()
    # A child that was forked before the call would make the call itself.
    assert eventually(actor.begin().is_asleep, PATIENCE)
    time.sleep(0.05)
    os.kill(actor.pid, signal.SIGALRM)
    assert actor.result() == [0] and actor.wait() == 0
