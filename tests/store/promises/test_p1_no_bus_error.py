"""P1: pages are backed before they are touched, and shortage is a bounded wait and an error."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from cgroups import memory_cgroup
from patterns import is_pattern, pattern
from support import (
    ALLOWANCE_BYTES,
    GIB,
    KIB,
    MIB,
    PATIENCE,
    boxed,
    eventually,
    keeper_of,
    kernel_bytes,
    python,
    started,
    strace,
)

PROGRAMS = Path(__file__).with_name("programs")


def fill(store, nbytes):
    """Holds objects until the store refuses one, and returns them with the refusal."""
    refs, block = [], np.ones(nbytes, np.uint8)
    while True:
        try:
            refs.append(store.put(block, timeout=0))
        except ebbtide.StoreFull as error:
            return refs, str(error)


def test_a_drafts_pages_are_backed_before_it_is_handed_out(store):
    draft = store.create(100 * MIB, "uint8")
    assert kernel_bytes(keeper_of(store)) >= draft.array.nbytes


def test_twice_the_limit_is_refused_without_waiting():
    store = ebbtide.connect(limit="64MiB")
    with pytest.raises(ebbtide.StoreFull, match=r"cannot place 128 MiB.*limit \(64 MiB\)"):
        store.put(np.zeros(128 * MIB, np.uint8), timeout=None)
    assert store.get(store.put(b"small")) == b"small"


@pytest.mark.parametrize("nbytes", [100, 20 * KIB, 100 * KIB, 3 * MIB])
def test_the_kernel_never_holds_more_than_the_limit(nbytes):
    store = ebbtide.connect(limit="32MiB")
    refs, refusal = fill(store, nbytes)
    assert 24 * MIB < kernel_bytes(keeper_of(store)) <= 32 * MIB
    assert "the store's limit (32 MiB)" in refusal
    refs.clear()
    store.put(np.zeros(24 * MIB, np.uint8))


def hold_40_mib(store):
    ref = store.put(bytes(40 * MIB))
    yield
    time.sleep(0.3)
    del ref
    yield


def test_a_full_store_waits_and_then_names_the_holders(fork):
    store = ebbtide.connect(limit="64MiB")
    holder = fork(hold_40_mib, store)
    holder.step()
    began = time.monotonic()
    with pytest.raises(ebbtide.StoreFull, match=rf"holders: pid {holder.pid} .* 40 MiB in 1 obj"):
        store.put(bytes(40 * MIB), timeout=2)
    assert time.monotonic() - began >= 2


def test_a_put_succeeds_if_space_frees_in_time(fork):
    store = ebbtide.connect(limit="64MiB")
    holder = fork(hold_40_mib, store)
    holder.step()
    holder.begin()
    assert is_pattern(store.get(store.put(pattern(1, 40 * MIB), timeout=PATIENCE)), 1)


def test_a_full_dev_shm_has_no_effect():
    source = """
        import ebbtide, numpy as np, os
        first = ebbtide.put(np.ones(1 << 20))
        os.system("cat /dev/zero > /dev/shm/filler 2> /dev/null")
        assert os.statvfs("/dev/shm").f_bavail == 0
        queue = ebbtide.Queue()
        queue.put(np.ones(1 << 24))
        print(queue.get().sum() + ebbtide.get(first).sum())
    """
    assert float(python(source, prefix=boxed(shm="1m")).stdout) == (1 << 24) + (1 << 20)


@pytest.mark.parametrize("is_an_ancestors", [False, True])
def test_more_than_the_cgroup_allows_is_an_error_and_not_a_kill(cgroup, fork, is_an_ancestors):
    def job(cgroup):
        cgroup.enter()
        store = ebbtide.connect(limit="8GiB")
        with pytest.raises(ebbtide.StoreFull, match=r"1 GiB.*container's memory limit \(512 MiB"):
            store.put(np.broadcast_to(np.uint8(1), GIB), timeout=None)
        refs, refusal = fill(store, 8 * MIB)
        assert "container's memory limit (512 MiB)" in refusal
        assert len(refs) * 8 * MIB > 384 * MIB

    with memory_cgroup(None, below=cgroup) as inner:
        fork(job, inner if is_an_ancestors else cgroup).finish()
    assert cgroup.oom_kills() == 0


@pytest.mark.parametrize("nbytes", [256 * KIB, 100 * MIB])
def test_writers_at_once_do_not_spend_the_same_headroom(cgroup, fork, nbytes):
    # The keeper is outside, so only the writers can know of their limit.
    store = ebbtide.connect(limit="8GiB")

    def writer():
        cgroup.enter()
        yield
        drafts = []
        with pytest.raises(ebbtide.StoreFull, match="container"):
            while True:
                drafts.append(store.create(nbytes, "uint8", timeout=0))
        yield len(drafts) * nbytes

    writers = [fork(writer) for _ in range(8)]
    for writer in writers:
        writer.step()
    placed = sum(writer.result() for writer in [writer.begin() for writer in writers])
    assert placed > 256 * MIB and eventually(lambda: cgroup.shmem_bytes() >= placed, PATIENCE)
    assert cgroup.oom_kills() == 0
    for writer in writers:
        writer.kill()
    store.close()


def test_warm_memory_makes_way_for_a_growing_heap(cgroup, fork):
    def job():
        cgroup.enter()
        store = ebbtide.connect(retain="forever")
        # Held for the first look: once it is warm, it begins to shrink.
        draft = store.create(400 * MIB, "uint8")
        yield (keeper := keeper_of(store))
        del draft
        heap = []
        while len(heap) < 400:
            heap.append(np.ones(MIB, np.uint8))
            # It pauses inside the margin, since a heap that outruns the keeper is killed.
            assert eventually(lambda: len(heap) * MIB + kernel_bytes(keeper) < 484 * MIB, PATIENCE)
        yield

    actor = fork(job)
    keeper = actor.step()
    assert kernel_bytes(keeper) >= 400 * MIB
    actor.step()
    assert kernel_bytes(keeper) < 112 * MIB
    assert cgroup.oom_kills() == 0


@pytest.mark.parametrize("lack", ["huge pages", "EINVAL", "ENOSYS"])
def test_pages_are_backed_and_returned_on_a_kernel_that_lacks_the_fast_way(served, lack):
    keeper = keeper_of(ebbtide.connect(served))
    command = [sys.executable, PROGRAMS / "back_and_return.py"]
    if lack == "huge pages":
        command.append(lack)
    else:
        command[:0] = strace("-o", os.devnull, "-e", f"inject=madvise:error={lack}")
    with started(command, env={"EBBTIDE_SOCKET": str(served)}) as job:
        assert job.stdout.readline() == "\n", job.stderr.read()
        assert kernel_bytes(keeper) >= 64 * MIB
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "\n", job.stderr.read()
        assert eventually(lambda: kernel_bytes(keeper) <= ALLOWANCE_BYTES, 5 + 64 / 1024)


def test_a_kernel_that_refuses_to_back_pages_gives_an_error(served):
    source = """
        import ebbtide
        try:
            ebbtide.put(bytes(1 << 24))
        except ebbtide.StoreFull as error:
            print(error)
    """
    refusing = strace("-o", os.devnull, "-e", "inject=madvise,fallocate:error=ENOMEM")
    result = python(source, prefix=refusing, env={"EBBTIDE_SOCKET": str(served)})
    assert "the kernel refused to back" in result.stdout
