"""One maker at a time, however many ask."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ebbtide
from support import PATIENCE, is_in_store


def stuck(store):
    """A factory that says that it has started, and never ends."""
    return lambda: (store.put(os.getpid(), name="started"), signal.pause())


def test_the_factory_runs_once_among_processes_and_threads(store, fork):
    def factory():
        store.put(None, name=f"run {os.getpid()} {time.monotonic_ns()}")
        time.sleep(0.3)
        return np.arange(1000)

    def ask():
        with ThreadPoolExecutor(3) as threads:
            arrays = list(threads.map(lambda _: store.get_or_put("x", factory), range(3)))
        return all(is_in_store(a.ctypes.data) and a.sum() == 499_500 for a in arrays)

    actors = [fork(ask).begin() for _ in range(6)]
    assert [actor.result() for actor in actors] == [True] * 6
    assert len(store.names()) == 2


def test_a_waiter_takes_over_from_a_dead_maker_whose_child_lives_on(store, fork):
    def factory():
        if (child := os.fork()) == 0:
            signal.pause()
        store.put(child, name="child")
        signal.pause()

    maker = fork(store.get_or_put, "x", factory).begin()
    child = store.get("child", timeout=PATIENCE)
    try:
        waiter = fork(store.get_or_put, "x", lambda: "second").begin()
        maker.kill()
        assert waiter.result() == "second"
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_waiter_takes_over_from_one_that_raises(store):
    with ThreadPoolExecutor() as threads:
        waiters = []

        def factory():
            waiters.append(threads.submit(store.get_or_put, "x", lambda: "second"))
            time.sleep(0.2)
            assert not waiters[0].done()
            raise OSError("no such checkpoint")

        with pytest.raises(OSError, match="checkpoint"):
            store.get_or_put("x", factory)
        assert waiters[0].result(PATIENCE) == "second"


def test_a_wait_times_out_and_holds_up_no_other_name(store, fork):
    fork(store.get_or_put, "x", stuck(store)).begin()
    store.get("started", timeout=PATIENCE)
    with pytest.raises(TimeoutError, match="still making"):
        store.get_or_put("x", int, timeout=0.2)
    assert store.get_or_put("y", lambda: store.get_or_put("z", int) + 1) == 1
    store.put("by hand", name="x")
    assert store.get_or_put("x", int) == "by hand"


def test_bad_input_runs_no_factory(store):
    for name, options in [("", {}), ("x", {"ttl": -1}), ("x", {"timeout": -1})]:
        with pytest.raises(ebbtide.InvalidInput):
            store.get_or_put(name, pytest.fail, **options)
    with pytest.raises(TypeError, match="function"):
        store.get_or_put("x", np.ones(3))
    with pytest.raises(ebbtide.InvalidInput, match="same name"):
        store.get_or_put("x", lambda: store.get_or_put("x", int))
    assert store.names() == []


def test_the_options_are_those_of_put_and_get(store):
    assert store.get_or_put("x", lambda: np.ones(3), ttl=0, writable=True).flags.writeable
    assert not store.get_or_put("y", lambda: np.ones(3)).flags.writeable
    time.sleep(0.1)
    assert store.names() == ["y"]


def test_a_name_missing_from_a_private_store_says_how_siblings_meet(store, served):
    with pytest.raises(KeyError, match=r"'x'.*ebbtide run.*ebbtide serve") as private:
        store.get("x")
    with pytest.raises(KeyError, match=r"^'x'$") as shared:
        ebbtide.connect(served).get("x")
    assert private.value.args == shared.value.args == ("x",)
