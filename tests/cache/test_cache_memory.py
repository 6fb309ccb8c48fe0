"""A cache takes what is free, gives way, and keeps the store's promises."""

import contextlib
import json
import os
import re
import signal
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from sources import Samples, epoch

import ebbtide
from cgroups import memory_cgroup
from nodes import fill
from planting import dashboard_of, fetch
from support import (
    EBBTIDE,
    KIB,
    MIB,
    PARTS,
    PATIENCE,
    eventually,
    keeper_of,
    kernel_bytes,
    kill_keeper,
    python,
    run,
    serving,
    started,
)

pytestmark = pytest.mark.filterwarnings("ignore:the cache of .* is full")


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("as_function", [False, True])
def test_a_full_cache_hits_as_often_as_the_share_that_fits_and_says_so_once(store, as_function):
    source = Samples(400, 80 * KIB)
    options = {"limit": 200 * 80 * KIB, "store": store}
    cache = ebbtide.cached(source.__getitem__ if as_function else source, **options)
    read = cache if as_function else cache.__getitem__
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for seed in range(4):
            assert all(read(n)[0] == n for n in np.random.default_rng(seed).permutation(400))
    hits, _, entries, nbytes = cache.cache_info()
    assert 190 <= entries <= 200 and hits == 3 * entries and nbytes <= options["limit"]
    (warning,) = warned
    assert f"% fitted: {entries} of {'about 40' if as_function else '400'}" in str(warning.message)


def test_an_object_finds_the_room_that_it_would_without_a_cache():
    with ebbtide.connect(limit="64MiB") as store:
        samples = ebbtide.cached(Samples(400, 256 * KIB), store=store)
        epoch(samples)
        assert samples.cache_info().bytes > 48 * MIB
        kept = [samples[index] for index in range(400)]
        ref = store.create(63 * MIB, "uint8", timeout=0).seal()
        assert store.stats()["refusals"] == 0 and epoch(samples) < 4
        assert all((sample == index).all() for index, sample in enumerate(kept))
        del ref
        assert eventually(lambda: epoch(samples) > 180, PATIENCE)


def test_the_books_balance_and_the_memory_ends_with_the_cache(store):
    def balances():
        stats = store.stats()
        return kernel_bytes(keeper) == sum(stats[part] for part in PARTS)

    keeper, samples = keeper_of(store), ebbtide.cached(Samples(500, 100 * KIB), store=store)
    epoch(samples)
    store.trim()
    assert eventually(balances, PATIENCE) and epoch(samples) == 500
    assert store.stats()["cached_bytes"] > kernel_bytes(keeper) - MIB
    del samples
    assert eventually(lambda: kernel_bytes(keeper) < MIB, 5)


def grow_a_heap_beside_a_full_cache(cgroup, socket=None):
    cgroup.enter()
    store = ebbtide.connect(socket) if socket else ebbtide.connect(retain=0)
    samples = ebbtide.cached(Samples(2048, 512 * KIB), store=store)
    epoch(samples)
    yield samples.cache_info().bytes, epoch(samples, 1) / len(samples), keeper_of(store)
    heap = []
    while True:
        heap.append(np.ones(16 * MIB, np.uint8))
        yield
        assert (samples[len(heap)] == len(heap)).all()


@pytest.mark.parametrize("is_served", [False, True])
def test_in_a_cgroup_of_half_the_data_it_shrinks_as_the_heap_grows(
    cgroup, fork, tmp_path, is_served
):
    with serving(socket := tmp_path / "store.sock"):
        job = fork(grow_a_heap_beside_a_full_cache, cgroup, socket if is_served else None)
        cached_bytes, hit_rate, _ = job.step()
        assert 256 * MIB < cached_bytes < 400 * MIB and hit_rate > 0.25
        for _ in range(24):
            job.step()
            # The job is idle meanwhile, so this is the keeper's doing.
            assert eventually(lambda: cgroup.usage_bytes() < 450 * MIB, PATIENCE)
        assert cgroup.oom_kills() == 0 and cgroup.shmem_bytes() < 48 * MIB


def test_what_an_ended_job_has_cached_gives_way_to_the_next_under_the_same_limit(
    cgroup, fork, tmp_path
):
    def fill_cache(own):
        own.enter()
        samples = ebbtide.cached(Samples(600, 512 * KIB), name="x", store=ebbtide.connect(socket))
        epoch(samples)
        return samples.cache_info().bytes

    def grow_a_heap(own):
        own.enter()
        heap = []
        while True:
            heap.append(np.ones(16 * MIB, np.uint8))
            yield

    with serving(socket := tmp_path / "store.sock"):
        with memory_cgroup(None, below=cgroup) as own:
            first = fork(fill_cache, own)
            assert first.step() > 256 * MIB
            first.kill()
        with memory_cgroup(None, below=cgroup) as own:
            second = fork(grow_a_heap, own)
            try:
                for _ in range(24):
                    second.step()
                    assert eventually(lambda: cgroup.usage_bytes() < 450 * MIB, PATIENCE)
            finally:
                second.kill()


def test_an_entry_that_has_gone_is_never_taken_for_another_caches():
    def once(index):
        if is_filled:
            raise LookupError
        return np.zeros(MIB, np.uint8)

    with ebbtide.connect(limit="64MiB") as store:
        is_filled, options = False, {"store": store, "verify": False}
        ours = ebbtide.cached(once, **options)
        theirs = ebbtide.cached(lambda _: np.ones(MIB, np.uint8), **options)
        [ours(index) for index in range(40)]
        is_filled = True
        store.create(32 * MIB, "uint8").seal()
        store.trim()
        assert 0 < ours.cache_info().entries < 35
        # They take the same slots. An index has 8 bits of a slot's generation, which come round.
        for _ in range(600):
            for index in range(1, 5):
                theirs(index)
                with pytest.raises(LookupError):
                    ours(index)
            theirs.cache_clear()


@pytest.mark.filterwarnings("ignore:.*with no cache")
def test_a_worker_that_is_reading_as_the_keeper_dies_gives_its_chunk_back_later(store, fork):
    def hold(sample):
        if holding:
            os.write(writer, b"!")
            os.read(resume, 1)
        return sample.sum()

    def read_twice():
        holding.append(1)
        samples[0]
        holding.clear()
        samples[0]

    (reader, writer), (resume, release), holding = os.pipe(), os.pipe(), []
    samples = ebbtide.cached(Samples(1, 16 * MIB), transform=hold, store=store, verify=False)
    samples[0]
    files = Path(f"/proc/{keeper_of(store)}/fd").iterdir()
    arena = next(file for file in files if "ebbtide-arena" in os.readlink(file)).open("rb")
    worker = fork(read_twice).begin()
    os.read(reader, 1)
    kill_keeper(store)
    samples[0]
    with arena:
        assert os.fstat(arena.fileno()).st_blocks * 512 >= 16 * MIB
        os.write(release, b"!")
        worker.result()
        assert os.fstat(arena.fileno()).st_blocks * 512 < 4 * MIB


def test_with_its_keeper_stopped_a_process_gives_the_memory_back_itself(cgroup, fork):
    job = fork(grow_a_heap_beside_a_full_cache, cgroup)
    with stopped(job.step()[2]):
        for _ in range(22):
            job.step()
            # A process looks at its headroom ten times a second.
            time.sleep(0.1)
        assert cgroup.oom_kills() == 0 and cgroup.shmem_bytes() < 128 * MIB


def test_a_stopped_keeper_leaves_hits_and_only_stops_growth(store):
    source = Samples(100)
    samples = ebbtide.cached(source, store=store)
    epoch(samples)
    before, source.count = samples.cache_info(), 200
    with stopped(keeper_of(store)):
        assert samples.cache_info() == before
        assert epoch(samples) == 100
        samples.cache_clear()
        assert epoch(samples) == 0
    assert eventually(lambda: epoch(samples) == 200, PATIENCE)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_after_the_keepers_death_the_old_memory_goes_back_and_workers_fill_a_new_cache(method):
    program = Path(__file__).parent / "programs/outlive_the_keeper.py"
    with memory_cgroup(None) as cgroup:
        result = python(program, cgroup.directory, method)
    assert json.loads(result.stdout) == {"hits": [0, 200, 0, 200], "copies": 1}


def test_a_given_store_that_dies_leaves_the_source(store):
    samples = ebbtide.cached(Samples(10), store=store)
    epoch(samples)
    kill_keeper(store)
    with warnings.catch_warnings(action="ignore"):
        assert epoch(samples) == 0


def test_workers_that_are_killed_at_any_point_leave_no_half_entry(store, fork):
    def fill_for_ever(seed):
        while True:
            epoch(samples, seed)
            samples.cache_clear()

    samples = ebbtide.cached(Samples(24, 600 * KIB), store=store, verify=False)
    for seed in range(40):
        workers = [fork(fill_for_ever, seed + offset).begin() for offset in (0, 0, 1)]
        time.sleep(0.005 + seed / 2000)
        assert not any(worker.has_answered() for worker in workers)
        for worker in workers:
            worker.kill()
        epoch(samples)
    assert eventually(lambda: epoch(samples) == 24, PATIENCE)
    assert store.stats()["live_bytes"] == 0


def test_processes_in_step_make_one_copy(store, fork):
    samples = ebbtide.cached(Samples(300, 300 * KIB), store=store)
    for rank in [fork(epoch, samples).begin() for _ in range(4)]:
        rank.result()
    assert samples.cache_info().entries == 300
    store.trim()
    assert kernel_bytes(keeper_of(store)) < 1.15 * 300 * 300 * KIB


def test_the_next_job_on_a_served_store_finds_a_named_cache(served):
    job = """
        import ebbtide
        square = ebbtide.cached(lambda n: n * n, name="squares")
        print(sum(map(square, range(10))), *square.cache_info()[:3])
    """
    outputs = [python(job, env={"EBBTIDE_SOCKET": str(served)}).stdout for _ in range(2)]
    assert outputs == ["285 0 10 10\n", "285 10 10 10\n"]
    with ebbtide.connect(served) as store:
        assert store.stats()["cached_bytes"] > 0
        assert eventually(lambda: store.trim() or not store.stats()["cached_bytes"], PATIENCE)


def test_its_bytes_and_hit_rate_show_in_stats_top_and_the_metrics(tmp_path):
    socket = tmp_path / "store.sock"
    with started([EBBTIDE, "serve", "--socket", socket, "--http", "0"]) as server:
        url = dashboard_of(server)
        assert "serving at" in server.stderr.readline()
        samples = ebbtide.cached(Samples(3, MIB), store=ebbtide.connect(socket))
        assert sum(epoch(samples) for _ in range(4)) == 9
        stats = run([EBBTIDE, "stats", "--socket", socket]).stdout
        assert re.search(r"cached +3(\.\d)? MiB", stats) and re.search("hit rate +75%", stats)
        top = run([EBBTIDE, "top"], env={"EBBTIDE_SOCKET": str(socket)}).stdout
        assert re.search(r"default +3(\.\d)? MiB +9 +3 +75%", top)
        figures = {"cached_bytes": samples.cache_info().bytes, "cache_hits_total": 9}
        for name, figure in (figures | {"cache_misses_total": 3}).items():
            sample = re.compile(rf"ebbtide_store_{name}{{.*}} {figure}\n")
            assert eventually(lambda s=sample: s.search(fetch(url + "metrics")), PATIENCE)


@pytest.mark.parametrize("is_served", [False, True])
def test_the_summary_has_the_caches_figures(tmp_path, is_served):
    job = "import ebbtide; f = ebbtide.cached(bytes); [f(1 << 20) for _ in range(4)]"
    report, socket = tmp_path / "report.json", tmp_path / "s"
    prefix = [EBBTIDE, "run", "--summary", "--report", report, "--"]
    with serving(socket):
        said = python(job, prefix=prefix, env={"EBBTIDE_SOCKET": str(socket)} if is_served else {})
    assert re.search(r"cached up to 1(\.\d)? MiB; hit rate 75%: 3 hits, 1 misses", said.stderr)
    assert ("all jobs" in said.stderr) == is_served
    cache = json.loads(report.read_text())["cache"]
    assert (cache["hits"], cache["misses"], cache["is_shared"]) == (3, 1, is_served)
    assert MIB < cache["peak_bytes"] < 2 * MIB


def test_tenants_have_their_own_caches_and_give_way_to_each_other(node, fork):
    def cache_all(tenant):
        make = ebbtide.cached
        samples = make(Samples(400, 256 * KIB), name="same", store=node.join(tenant))
        yield epoch(samples)

    node.write("64MiB", a={}, b={})
    with node.running():
        hoarder = fork(cache_all, "a")
        hoarder.step()
        hoarder.stop()
        assert node.stats("a")["cached_bytes"] > 48 * MIB
        assert fork(cache_all, "b").step() == 0
        assert fork(lambda: len(fill(node.join("b"), MIB, at_least=60)[0])).step() >= 60
        assert node.stats("a")["cached_bytes"] < 4 * MIB
