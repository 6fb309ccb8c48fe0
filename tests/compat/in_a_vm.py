"""Checks that change the kernel's own settings. `make kernels` runs them, in a virtual machine."""

import contextlib
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from cgroups import memory_cgroup
from patterns import is_pattern, pattern
from support import ALLOWANCE_BYTES, KIB, MIB, PATIENCE, eventually, keeper_of, kernel_bytes, python

pytestmark = pytest.mark.skipif("IN_VM" not in os.environ, reason="changes the whole machine")

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


@contextlib.contextmanager
def setting(path, value, afterwards):
    Path(path).write_text(value)
    try:
        yield
    finally:
        Path(path).write_text(afterwards)


def fill(store, nbytes):
    drafts = []
    with pytest.raises(ebbtide.StoreFull) as refusal:
        while True:
            drafts.append(store.create(nbytes, "uint8", timeout=0))
    return drafts, str(refusal.value)


def keep_every_eighth():
    store = ebbtide.connect(limit="128MiB", retain=0)
    keeper = keeper_of(store)
    assert kernel_bytes(keeper) < 256 * KIB
    refs = [store.put(pattern(seed, 256 * KIB)) for seed in range(256)][::8]
    store.trim()
    # khugepaged would fill the holes again.
    scans = HUGE_PAGES / "khugepaged" / "full_scans"
    before = scans.read_text()
    eventually(lambda: scans.read_text() != before, 2)
    assert kernel_bytes(keeper) <= len(refs) * 256 * KIB + ALLOWANCE_BYTES
    assert all(is_pattern(store.get(ref), 8 * number) for number, ref in enumerate(refs))
    _drafts = fill(store, 300 * KIB)
    assert kernel_bytes(keeper) <= 128 * MIB


@pytest.mark.parametrize("choice", ["always", "within_size", "advise", "deny", "force"])
def test_the_books_hold_whatever_the_host_says_of_huge_pages(choice):
    with (
        setting(HUGE_PAGES / "shmem_enabled", choice, "never"),
        setting(HUGE_PAGES / "khugepaged" / "scan_sleep_millisecs", "10", "10000"),
    ):
        source = "import in_a_vm; in_a_vm.keep_every_eighth()"
        python(source, env={"PYTHONPATH": f"{Path(__file__).parent}:{Path(__file__).parents[1]}"})


def test_memory_high_is_a_limit(cgroup, fork):
    def job():
        cgroup.enter()
        drafts, refusal = fill(ebbtide.connect(limit="1GiB"), 8 * MIB)
        assert "container's memory limit (128 MiB)" in refusal and len(drafts) >= 8

    (cgroup.directory / "memory.high").write_text(str(128 * MIB))
    fork(job).finish()
    assert "high 0" in (cgroup.directory / "memory.events").read_text()


def test_a_cgroup_that_is_full_of_the_kernels_caches_has_room(fork):
    def job(cgroup):
        cgroup.enter()
        store = ebbtide.connect(limit="1GiB")
        stat = cgroup.directory / "memory.stat"
        while int(stat.read_text().split("slab_reclaimable ")[1].split()[0]) < 100 * MIB:
            # Linux remembers that each is missing.
            assert not any(os.access(f"/tmp/{os.urandom(100).hex()}", 0) for _ in range(10_000))
        drafts, _ = fill(store, 4 * MIB)
        assert len(drafts) >= 4

    with memory_cgroup(144 * MIB) as cgroup:
        fork(job, cgroup).finish()
        assert cgroup.oom_kills() == 0


def test_a_profilers_signals_do_not_stall_a_large_put(store, fork):
    def job():
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        assert store.get(store.put(np.ones(128 * MIB, np.uint8))).all()
        signal.setitimer(signal.ITIMER_REAL, 0)

    fork(job).finish()


def test_strict_overcommit_is_an_error_and_not_a_bus_error(fork):
    def job():
        store = ebbtide.connect(retain=0)
        keeper, kept = keeper_of(store), store.put(pattern(1, MIB))
        meminfo = Path("/proc/meminfo").read_text()
        limit_kib = int(meminfo.split("Committed_AS:")[1].split()[0]) + 256 * KIB
        with (
            setting("/proc/sys/vm/overcommit_kbytes", str(limit_kib), "0"),
            setting("/proc/sys/vm/overcommit_memory", "2", "0"),
        ):
            with pytest.raises(ebbtide.StoreFull, match="the kernel refused to back"):
                store.create(512 * MIB, "uint8")
            assert eventually(lambda: kernel_bytes(keeper) < ALLOWANCE_BYTES, PATIENCE)
            assert is_pattern(store.get(kept, writable=True), 1)

    fork(job).finish()
