"""P6: a tenant cannot read another's objects, take its reserve, or stall or crash the store."""

import contextlib
import mmap
import os
import pickle
import random
import resource
import socket
import struct
import time
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from cgroups import memory_cgroup
from nodes import UIDS, become, fill
from patterns import is_pattern, pattern
from support import GIB, MIB, PATIENCE, eventually, kernel_bytes

GREETING = b"EBBT" + struct.pack("<I", 2)
HELLO, JOIN = b"\0" + bytes(16), b"\1\0"


@pytest.fixture
def pair(node):
    node.write("96MiB", a={"reserve": "16MiB"}, b={"reserve": "32MiB", "limit": "64MiB"})
    with node.running():
        yield node


def own_file(kind):
    """This process's descriptor for its store's arena or table. The newest, if it has several."""
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return max(
        (path.stat().st_ino, int(path.name))
        for path in paths
        if f"ebbtide-{kind}" in os.readlink(path)
    )[1]


def dial(path):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(5)
    client.connect(str(path))
    return client


def frame(body):
    return struct.pack("<I", len(body)) + body


def works_at_once(node):
    """Tenant b's steps: each uses most of its reserve, cold, through a new connection."""
    store = node.join("b")
    kept = store.get(store.put(pattern(0, MIB)))
    while True:
        began = time.monotonic()
        store = ebbtide.connect(node.socket("b"))
        for seed in range(3):
            store.put(pattern(seed, 8 * MIB), name=str(seed), timeout=0)
        assert all(is_pattern(store.get(str(seed)), seed) for seed in range(3))
        assert is_pattern(kept, 0)
        for name in store.names():
            store.delete(name)
        store.trim()
        yield time.monotonic() - began


def test_only_a_tenants_users_get_in(pair, fork):
    assert fork(lambda: pair.join("a").stats()["tenant"]).step() == "a"
    with pytest.raises(ebbtide.AccessDenied, match="may not open"):
        fork(pair.join, "a", UIDS["b"]).step()
    # The keeper checks for itself, whatever the file's mode.
    os.removexattr(pair.socket("a"), "system.posix_acl_access")
    pair.socket("a").chmod(0o666)
    with pytest.raises(ebbtide.AccessDenied, match=f"user {UIDS['b']} is not among"):
        fork(pair.join, "a", UIDS["b"]).step()
    with pytest.raises(ebbtide.AccessDenied, match="statistics only"):
        ebbtide.connect(pair.socket("a"))
    stats = pair.stats("b")
    assert (stats["reserve_bytes"], stats["limit_bytes"]) == (32 * MIB, 64 * MIB)


def test_objects_names_and_pages_never_pass_between_tenants(pair, fork):
    def write():
        store = pair.join("a")
        yield pickle.dumps(store.put(b"secret" * MIB, name="model"))
        ref = store.put(b"secret" * (8 * MIB))
        del ref
        yield

    def look():
        store = pair.join("b")
        assert store.names() == [] and store.stats()["objects"] == 0
        with pytest.raises(ebbtide.AccessDenied):
            pickle.loads(pickled)
        # This needs the memory that the other has just freed.
        assert not store.create(60 * MIB, "uint8").array.any()

    writer = fork(write)
    pickled = writer.step()
    writer.step()
    fork(look).finish()
    assert pair.stats("a")["names"] == 1


def test_a_tenant_that_overruns_its_limit_is_the_only_one_to_wait_or_fail(pair, fork):
    def overrun():
        store = pair.join("a")
        refs, why = fill(store, MIB)
        yield len(refs), why
        while True:
            with contextlib.suppress(ebbtide.StoreFull):
                refs.append(store.put(bytes(MIB), timeout=0.01))

    greedy, victim = fork(overrun), fork(works_at_once, pair)
    count, why = greedy.step()
    assert 60 <= count < 64 and "reserve (16 MiB)" in why and "share (48 MiB)" in why
    assert f"pid {greedy.pid}" in why
    greedy.begin()
    assert max(victim.step() for _ in range(5)) < 5
    assert kernel_bytes(pair.server.pid) <= 96 * MIB
    assert "tenant's limit (64 MiB)" in fork(lambda: fill(pair.join("b"), 65 * MIB)[1]).step()


def test_a_stopped_tenant_gives_up_its_warm_memory_and_keeps_its_live(node, fork):
    def hoard():
        store = node.join("a")
        refs, _ = fill(store, MIB)
        del refs[8:]
        yield

    node.write("64MiB", more='retain = "forever"', a={}, b={})
    with node.running():
        hoarder = fork(hoard)
        hoarder.step()
        hoarder.stop()
        assert node.stats("a")["warm_bytes"] > 50 * MIB
        assert fork(lambda: len(fill(node.join("b"), MIB, at_least=53)[0])).step() >= 53
        assert node.stats("a")["objects"] == 8


def test_a_tenant_that_recycles_the_whole_pool_yields_half_to_one_that_waits(node, fork):
    def stream(tenant):
        store, refs = node.join(tenant), []
        while True:
            try:
                refs.append(store.create(MIB, "uint8", timeout=0.02).seal())
            except ebbtide.StoreFull:
                del refs[:1]

    def are_even():
        return all(27 <= node.stats(tenant)["objects"] <= 33 for tenant in "ab")

    node.write("64MiB", a={}, b={})
    with node.running():
        fork(stream, "a").begin()
        assert eventually(lambda: node.stats("a")["objects"] > 55, PATIENCE)
        fork(stream, "b").begin()
        assert eventually(are_even, PATIENCE)


def flood_with_connections(path):
    clients = []
    while True:
        with contextlib.suppress(OSError):
            clients = [*clients[-600:], dial(path)]
            clients[-1].send(random.choice([b"", GREETING, os.urandom(100)]))


def flood_without_reading(path):
    """Leaves the descriptors of each welcome waiting in its socket."""
    clients = []
    while len(clients) < 900:
        with contextlib.suppress(OSError):
            client = dial(path)
            client.recv(8)
            client.send(GREETING + frame(HELLO))
            client.recv(100)
            client.send(frame(JOIN))
            if client.recv(1, socket.MSG_PEEK):
                clients.append(client)
                client.send(b"\xff" * 100)


def flood_with_requests(path):
    store = ebbtide.connect(path)
    refs, why = fill(store, 1)
    assert "limit" in why
    with pytest.raises(ebbtide.StoreFull, match="names"):
        for number in range(100_000):
            refs.pop()
            store.put(b"", name=f"{number:1000}")
    while True:
        store.stats()


def scribble(path):
    store = ebbtide.connect(path)
    refs, dice = [store.put(bytes(100_000), timeout=0) for _ in range(50)], random.Random(0)
    table = np.frombuffer(mmap.mmap(own_file("table"), MIB // 4), np.uint64)
    while refs:
        noise = np.frombuffer(dice.randbytes(table.nbytes), np.uint64)
        table[:] = noise >> np.uint64(64 - dice.choice([1, 8, 64]))
        with contextlib.suppress(ebbtide.Error):
            store.trim()


@pytest.mark.parametrize(
    "abuse", [flood_with_connections, flood_without_reading, flood_with_requests, scribble]
)
def test_an_unruly_tenant_harms_only_itself(node, fork, abuse):
    def misbehave():
        become(UIDS["a"])
        abuse(node.socket("a"))

    def confine():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    node.write("64MiB", a={"limit": "8MiB"}, b={"reserve": "32MiB"})
    # Root is exempt from the limit on descriptors in flight.
    unprivileged = ["setpriv", "--bounding-set=-sys_resource,-sys_admin"]
    with node.running(unprivileged, preexec_fn=confine):
        abuser = fork(misbehave).begin()
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            assert fork(works_at_once, node).step() < 5
        assert not abuser.has_answered(), abuser.result()
        assert len(os.listdir(f"/proc/{node.server.pid}/fd")) < 200


TRESPASSES = {
    "writing the arena": lambda: os.pwrite(own_file("arena"), b"x", GIB // 2),
    "reading the arena": lambda: mmap.mmap(own_file("arena"), GIB)[GIB // 2],
    "allocating in the arena": lambda: os.posix_fallocate(own_file("arena"), GIB // 2, 128 * MIB),
    "filling the table": lambda: os.pwrite(own_file("table"), bytes(128 * MIB), 64 * MIB),
}


@pytest.mark.parametrize("kind", TRESPASSES)
def test_a_tenant_that_touches_what_it_was_not_granted_is_disconnected(pair, fork, kind):
    def trespass():
        store = pair.join("a")
        view = store.get(store.put(pattern(1, MIB), name="kept"))
        arena = own_file("arena")
        TRESPASSES[kind]()
        yield
        with pytest.raises(ebbtide.StoreGone):
            store.put(1)
        assert eventually(lambda: os.fstat(arena).st_blocks * 512 < 2 * MIB, 5)
        assert is_pattern(view, 1) and ebbtide.connect(pair.socket("a")).names() == []

    victim, trespasser = fork(works_at_once, pair), fork(trespass)
    victim.step()
    trespasser.step()
    said = pair.said()
    assert "tenant a is disconnected" in said and "not granted" in said
    trespasser.finish()
    victim.step()


def test_each_cgroup_pays_for_its_own_objects(node, fork):
    def write(cgroup):
        cgroup.enter()
        ref = node.join("a").put(pattern(0, 32 * MIB))
        yield
        del ref

    node.write("256MiB", more='retain = "forever"', a={})
    with memory_cgroup(GIB) as first, memory_cgroup(GIB) as second, node.running():
        cold_bytes = []
        for cgroup in [first, second, first]:
            writer = fork(write, cgroup)
            writer.step()
            # The kernel batches its counts.
            assert eventually(lambda c=cgroup: 31 * MIB < c.shmem_bytes() < 36 * MIB, PATIENCE)
            writer.finish()
            cold_bytes.append(node.stats("a")["cold_granted_bytes"])
        assert cold_bytes[0] < cold_bytes[1] == cold_bytes[2]
