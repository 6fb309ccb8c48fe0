"""P8: no call outlasts its timeout, and an unmodified program survives its keeper."""

import contextlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import ebbtide
import ebbtide.numpy
from support import EBBTIDE, MIB, PATIENCE, eventually, is_in_store, keeper_of, python, started

PROGRAMS = Path(__file__).parent.parent / "programs"
RUN = [EBBTIDE, "run", "--"]


@contextlib.contextmanager
def stopped_keeper(store):
    pid = keeper_of(store)
    os.kill(pid, signal.SIGSTOP)
    try:
        states = Path(f"/proc/{pid}/task").glob("*/status")
        assert all(eventually(lambda s=s: "State:\tT" in s.read_text(), PATIENCE) for s in states)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


CALLS = {
    "put": lambda store, timeout: store.put(np.ones(8 * MIB, np.uint8), timeout=timeout),
    "name": lambda store, timeout: store.put(b"", name="other", timeout=timeout),
    "create": lambda store, timeout: store.create(16 * MIB, np.uint8, timeout=timeout),
    "get": lambda store, timeout: store.get("name", timeout=timeout),
    "get_or_put": lambda store, timeout: store.get_or_put("other", bytes, timeout=timeout),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_ends_within_a_second_of_its_timeout(store, call):
    store.put(b"value", name="name")
    with stopped_keeper(store):
        began = time.monotonic()
        with pytest.raises(ebbtide.StoreGone, match="has not answered"):
            CALLS[call](store, 0.2)
        assert 0.2 <= time.monotonic() - began <= 1.2
    assert store.get("name", timeout=PATIENCE) == b"value"


def test_a_queue_keeps_its_timeout_and_its_message_when_a_part_is_on_disk():
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        ebbtide.connect(limit="8MiB", spill_dir=folder) as store,
    ):
        queue = ebbtide.Queue(store=store)
        for seed in range(4):
            queue.put({"array": np.full(4 * MIB, seed, np.uint8)})
        with stopped_keeper(store):
            began = time.monotonic()
            with pytest.raises(ebbtide.StoreGone, match="has not answered"):
                queue.get(timeout=0.2)
            assert time.monotonic() - began <= 1.2
        assert [queue.get(timeout=PATIENCE)["array"][-1] for _ in range(4)] == [0, 1, 2, 3]


def test_signals_do_not_prolong_a_wait(store):
    stock = signal.signal(signal.SIGUSR1, lambda *_: None)
    pester = "import os, sys, time\nwhile True: os.kill(int(sys.argv[1]), 10); time.sleep(0.01)"
    try:
        with (
            started([sys.executable, "-c", pester, os.getpid()]),
            stopped_keeper(store),
            pytest.raises(ebbtide.StoreGone),
        ):
            store.get("name", timeout=0.5)
    finally:
        signal.signal(signal.SIGUSR1, stock)


def test_only_the_first_of_many_allocations_waits(store):
    with stopped_keeper(store), ebbtide.numpy.allocator(store):
        began = time.monotonic()
        arrays = [np.empty(40 * MIB, np.uint8) for _ in range(10)]
        assert time.monotonic() - began < 2
    assert not any(is_in_store(array.ctypes.data) for array in arrays)
    with ebbtide.numpy.allocator(store):
        assert eventually(
            lambda: is_in_store((_ := np.empty(40 * MIB, "u1")).ctypes.data), PATIENCE
        )


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_outlives_its_keeper_says_so_and_gets_another(method):
    result = python(PROGRAMS / "pool_in_trouble.py", "killed", method, prefix=RUN)
    assert result.stdout == "all arrived\n"
    assert "keeper has exited" in result.stderr


def test_a_spawned_worker_with_too_few_descriptors_to_join_gets_its_tasks():
    result = python(PROGRAMS / "pool_in_trouble.py", "few descriptors", "spawn", prefix=RUN)
    assert result.stdout == "all arrived\n"


def test_a_child_that_is_no_member_gets_its_messages():
    assert python(PROGRAMS / "receiver_without_descriptors.py", prefix=RUN).stdout == "0\nTrue\n"


def test_a_message_outlives_the_owners_handle_after_a_restart():
    assert python(PROGRAMS / "owner_drops_its_queue.py", prefix=RUN).stdout == "7\n"
