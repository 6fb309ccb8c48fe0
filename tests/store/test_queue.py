"""`ebbtide.Queue`, held to the behaviour of `multiprocessing.Queue`."""

import multiprocessing
import multiprocessing.reduction
import os
import pickle
import signal
import threading
import time
from pathlib import Path
from queue import Empty, Full

import numpy as np
import pytest

import ebbtide
from patterns import churn, is_pattern, pattern
from support import (
    KIB,
    MIB,
    PATIENCE,
    assert_empties,
    eventually,
    is_in_store,
    keeper_of,
    kill_keeper,
    need_modules,
    python,
)

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(params=["multiprocessing", "ebbtide"])
def either(request, store):
    """Makes queues of each kind, so that the test also proves what the original does."""
    if request.param == "ebbtide":
        return lambda *maxsize: ebbtide.Queue(*maxsize, store=store)
    return multiprocessing.Queue


def test_messages_come_in_order(either):
    queue, messages = either(), [None, b"", "text", bytes(100 * KIB), (1, [2])]
    assert queue.empty() and not queue.full()
    for message in messages:
        queue.put(message)
    assert queue.qsize() == len(messages)
    assert [queue.get() for _ in messages] == messages


class _Reduced(int):
    pass


multiprocessing.reduction.register(_Reduced, lambda number: (str, (int(number),)))


@pytest.mark.parametrize("padding", [0, 1000])
def test_reducers_apply_wherever_their_value_hides_among_plain_ones(either, padding):
    queue, plain = either(), [None, True, 1.5, b"x", pattern, *range(padding)]
    for hide in [lambda x: (1, [x]), lambda x: {x: 1}, lambda x: {"a": {1: x}}, lambda x: {x}]:
        queue.put([plain, hide(_Reduced(7))])
        assert queue.get() == [plain, hide("7")]
    plain.append(plain)
    queue.put(plain)
    received = queue.get()
    assert received[-1] is received


@pytest.mark.parametrize("maxsize", [0, -1])
def test_no_positive_maxsize_means_no_bound(either, maxsize):
    queue = either(maxsize)
    for number in range(100):
        queue.put_nowait(number)
    assert not queue.full() and [queue.get() for _ in range(100)] == list(range(100))


@pytest.mark.parametrize(
    "wait", [(False,), (False, 99), (True, 0), (True, -1), (True, 0.2)], ids=str
)
def test_a_full_or_empty_queue_raises_after_the_timeout(either, wait):
    queue, began = either(1), time.monotonic()
    with pytest.raises(Empty):
        queue.get(*wait)
    queue.put(1)
    assert queue.full()
    with pytest.raises(Full):
        queue.put(2, *wait)
    assert time.monotonic() - began >= (0.39 if wait == (True, 0.2) else 0)
    assert (queue.qsize(), queue.get()) == (1, 1)


def test_put_waits_for_room(either):
    queue = either(1)
    queue.put(1)
    sender = threading.Thread(target=queue.put, args=[2])
    sender.start()
    sender.join(0.2)
    assert sender.is_alive()
    assert [queue.get(), queue.get()] == [1, 2]
    sender.join()


def test_a_closed_queue_raises_value_error(either):
    queue = either()
    queue.close()
    queue.close()
    queue.join_thread()
    for use in [queue.get, lambda: queue.put(1)]:
        with pytest.raises(ValueError, match="is closed"):
            use()


def test_a_plain_pickle_is_refused(either):
    with pytest.raises(RuntimeError, match="inheritance"):
        pickle.dumps(either())


@pytest.mark.parametrize("nbytes", [64, 20 * KIB, 2 * MIB])
def test_what_is_received_is_writable_and_the_receivers_own(either, nbytes):
    queue, sent = either(), pattern(1, nbytes)
    for _ in range(2):
        queue.put(sent)
    first, second = queue.get(), queue.get()
    first[:] = 0
    assert is_pattern(second, 1) and is_pattern(sent, 1)


def test_a_large_message_is_received_without_a_copy_and_can_be_sent_on(store):
    queue = ebbtide.Queue(store=store)
    queue.put({"batch": pattern(1, MIB)})
    batch = queue.get()["batch"]
    assert is_in_store(batch.ctypes.data)
    queue.put(batch)
    batch[:] = 0
    assert is_pattern(queue.get(), 1)


def test_a_hundred_thousand_messages_may_wait(store):
    queue = ebbtide.Queue(store=store)
    for number in range(100_000):
        queue.put(b"%d" % number)
    assert queue.qsize() == 100_000
    assert all(queue.get_nowait() == b"%d" % number for number in range(100_000))
    assert queue.empty()


@pytest.mark.parametrize("is_killed", [False, True])
def test_messages_outlast_their_sender(store, fork, is_killed):
    queue = ebbtide.Queue(store=store)

    def send():
        for seed in range(100):
            queue.put(pattern(seed, 4 * KIB * seed))
        yield

    sender = fork(send)
    sender.step()
    sender.kill() if is_killed else sender.finish()
    churn(store, 4 * KIB, 400 * KIB)
    assert all(is_pattern(queue.get_nowait(), seed) for seed in range(100))


@pytest.mark.parametrize("maxsize", [0, 2])
def test_many_to_many_delivers_each_message_once_and_in_its_senders_order(store, fork, maxsize):
    queue, count = ebbtide.Queue(maxsize, store=store), 1500

    def send(sender):
        for number in range(count):
            queue.put(pattern(sender * count + number, 70 * KIB if number % 7 == 0 else 64))
            assert not maxsize or queue.qsize() <= maxsize

    def receive():
        seeds = []
        while (message := queue.get()) is not None:
            assert is_pattern(message)
            seeds.append(int(message[0]))
        return seeds

    receivers = [fork(receive).begin() for _ in range(3)]
    for sender in [fork(send, sender).begin() for sender in range(3)]:
        sender.result()
    for _ in receivers:
        queue.put(None)
    shares = [receiver.result() for receiver in receivers]
    assert sorted(seed for share in shares for seed in share) == list(range(3 * count))
    assert all(sorted(share) == sorted(share, key=lambda s: s // count) for share in shares)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_user_blocks_nobody_and_takes_no_room(store, fork, number):
    queue = ebbtide.Queue(2, store=store)

    def shuttle():
        yield
        while True:
            queue.put(bytes(70 * KIB))
            queue.get()

    for round in range(25):
        actor = fork(shuttle)
        actor.step()
        actor.begin()
        time.sleep(0.001 + round / 5000)
        actor.kill() if number == signal.SIGKILL else actor.stop()
        while not queue.empty():
            assert queue.get_nowait() == bytes(70 * KIB)
        queue.put_nowait(1)
        queue.put_nowait(2)
        assert queue.full() and [queue.get_nowait(), queue.get_nowait()] == [1, 2]


def test_a_receiver_that_died_waiting_swallows_nothing(store, fork):
    queue = ebbtide.Queue(store=store)
    dead, alive = fork(queue.get).begin(), fork(queue.get).begin()
    time.sleep(0.1)
    dead.kill()
    queue.put("message")
    assert alive.result() == "message"


def test_an_abandoned_queue_frees_its_messages(store, fork):
    queue = ebbtide.Queue(store=store)
    other = fork(signal.pause)
    for message in [bytes(100), np.ones(MIB), [np.ones(MIB)], store.put(np.ones(MIB))] * 5:
        queue.put(message)
    del message
    queue.close()
    assert store.stats()["live_bytes"] > 80 * MIB
    other.kill()
    assert_empties(store)


def test_a_failed_put_raises_in_the_sender_and_leaves_nothing():
    store = ebbtide.connect(limit="16MiB")
    queue = ebbtide.Queue(1, store=store)
    with pytest.raises(TypeError, match="pickle"):
        queue.put([np.ones(MIB), store.put(1), threading.Lock()])
    for too_much in [np.ones(4 * MIB), [np.ones(MIB), np.ones(MIB)]]:
        with pytest.raises(ebbtide.StoreFull):
            queue.put(too_much, timeout=0.1)
    assert queue.empty() and store.stats()["objects"] == 0


def test_a_queue_can_travel_in_a_queue(store):
    outer, inner = ebbtide.Queue(store=store), ebbtide.Queue(store=store)
    inner.put("message")
    outer.put(inner)
    del inner
    store.trim()
    assert outer.get().get_nowait() == "message"


def test_what_was_sent_can_be_received_after_the_keeper_has_died(store):
    queue = ebbtide.Queue(store=store)
    queue.put([pattern(1, MIB)])
    kill_keeper(store)
    assert is_pattern(queue.get()[0], 1)


def test_a_waiting_receiver_learns_of_the_keepers_death(store, fork):
    receiver = fork(ebbtide.Queue(store=store).get).begin()
    os.kill(keeper_of(store), signal.SIGKILL)
    with pytest.raises(ebbtide.StoreGone):
        receiver.result()


class _Hook:
    """Calls `action` while it is pickled."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


def test_an_interrupted_put_leaves_nothing(store, fork):
    queue = ebbtide.Queue(1, store=store)

    def fill_and_interrupt():
        queue.put(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)

    def send():
        with pytest.raises(KeyboardInterrupt):
            queue.put([np.ones(MIB), store.put(1), _Hook(fill_and_interrupt)])

    fork(send).finish()
    assert queue.get() == 0 and eventually(lambda: store.stats()["objects"] == 0, PATIENCE)


def test_a_child_forked_during_a_put_does_not_cancel_it(store, fork):
    queue = ebbtide.Queue(store=store)

    def fail_in_a_child():
        if not (child := os.fork()):
            raise ChildProcessError
        os.waitpid(child, 0)

    def send():
        try:
            queue.put([store.put(pattern(1, MIB)), _Hook(fail_in_a_child)])
        except ChildProcessError:
            os._exit(0)

    fork(send).finish()
    churn(store, MIB)
    assert is_pattern(store.get(queue.get()[0]), 1)


def test_closing_a_queue_spares_the_message_that_is_being_received(store):
    global _closing
    _closing = ebbtide.Queue(store=store), store
    _closing[0].put([_CloseOnArrival(), store.put(pattern(1, MIB))])
    assert is_pattern(store.get(_closing[0].get()[1]), 1)


class _CloseOnArrival:
    def __reduce__(self):
        return _close_and_churn, ()


def _close_and_churn():
    _closing[0].close()
    churn(_closing[1], MIB)


def test_any_tensor_is_copied_and_outlasts_its_sender():
    need_modules("torch")
    assert python(PROGRAMS / "unusual_tensors.py").stdout == "same\n"


def test_a_huge_maxsize_is_invalid_input(store):
    with pytest.raises(ebbtide.InvalidInput, match="maxsize"):
        ebbtide.Queue(2**70, store=store)
