"""A store that holds more than its memory, and what a bad disk can and cannot do to it."""

import contextlib
import os
import pickle
import random
import signal
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ebbtide
from ebbtide._codec import views
from nodes import fill, repeat_until_refused
from patterns import is_pattern, pattern
from support import (
    EBBTIDE,
    KIB,
    MIB,
    PATIENCE,
    boxed,
    eventually,
    is_in_store,
    is_running,
    keeper_of,
    kernel_bytes,
    python,
    serving,
    started,
    strace,
)

PROGRAMS = Path(__file__).with_name("programs")
LIMIT = 16 * MIB


@pytest.fixture
def store(tmp_path):
    with ebbtide.connect(limit=LIMIT, spill_dir=tmp_path / "spill") as store:
        yield store


def spill_files(keeper_pid):
    """The keeper's nameless files on a disk."""
    found = []
    for path in Path(f"/proc/{keeper_pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "/spill/" in os.readlink(path):
                found.append(path)
    return found


def put_many(store, count, nbytes=MIB, **options):
    return [store.put(pattern(seed, nbytes), **options) for seed in range(count)]


def are_intact(store, refs):
    return all(is_pattern(store.get(ref), seed) for seed, ref in enumerate(refs))


def push_out(store, nbytes, fillers=2 * LIMIT // MIB):
    """Spills all that can be, and waits for `nbytes` of it, since writes end in any order."""
    filler = b"\xee" * MIB
    refs = [store.put(filler) for _ in range(fillers)]
    del refs
    assert eventually(lambda: store.stats()["spilled_bytes"] >= nbytes, PATIENCE)


def put_until_refused(store, cause, timeout):
    refs = []
    repeat_until_refused(
        lambda: refs.append(store.put(pattern(len(refs), MIB), timeout=timeout)), cause
    )
    return refs


@pytest.mark.parametrize("nbytes", [30_000, 100_000, MIB, 10 * MIB])
def test_four_times_the_limit_comes_back_intact_and_then_leaves_the_disk(store, tmp_path, nbytes):
    refs = put_many(store, 4 * LIMIT // nbytes, nbytes)
    stats, keeper = store.stats(), keeper_of(store)
    (file,) = spill_files(keeper)
    assert stats["objects"] == len(refs) and stats["spilled_bytes"] > 2.5 * LIMIT
    assert 512 * file.stat().st_blocks >= stats["spilled_bytes"]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and not list((tmp_path / "spill").iterdir())
    assert are_intact(store, refs) and kernel_bytes(keeper) <= LIMIT
    assert store.stats()["peak_bytes"] <= LIMIT
    del refs
    store.trim()
    assert eventually(lambda: file.stat().st_blocks < 64, PATIENCE)


def test_it_is_off_without_a_directory_and_refuses_a_bad_one(tmp_path):
    with pytest.raises(ebbtide.StoreFull):
        put_many(ebbtide.connect(limit=LIMIT), 17, timeout=0)
    (file := tmp_path / "file").touch()
    for options, cause in [
        ({"spill_dir": file}, "cannot spill to"),
        ({"spill_dir": ""}, "cannot spill to"),
        ({"spill_dir": "a\0b"}, "cannot spill to"),
        ({"spill_limit": "1GiB"}, "needs a spill directory"),
        ({"spill_dir": tmp_path, "spill_limit": "50%"}, "not a size of disk"),
        ({"spill_dir": tmp_path, "spill_limit": 100}, "add a unit"),
    ]:
        with pytest.raises(ebbtide.InvalidInput, match=cause):
            ebbtide.connect(**options)


def test_no_kind_of_view_changes_or_leaves_memory(store, fork):
    queue, draft = ebbtide.Queue(store=store), store.create(MIB // 8, "uint64")
    draft.array[:] = pattern(3, MIB)
    queue.put(pattern(2, MIB))
    refs = put_many(store, 2)
    views = [store.get(refs[0]), store.get(refs[1], writable=True), queue.get(), draft.array]

    def inherit():
        yield
        return [is_pattern(view, seed) for seed, view in enumerate(views)]

    push_out(store, 0)
    assert all(is_pattern(view, seed) for seed, view in enumerate(views))
    (child := fork(inherit)).step()
    views.clear()
    push_out(store, 0)
    assert store.stats()["spilled_bytes"] == 0 and child.finish() == [True] * 4
    push_out(store, 2 * MIB)
    assert are_intact(store, refs)


def test_with_everything_in_view_a_get_is_a_bounded_wait_that_loses_nothing(store):
    refs = put_many(store, 30)
    views = [store.get(ref, timeout=PATIENCE) for ref in refs[:15]]
    with pytest.raises(ebbtide.StoreFull, match="limit"):
        store.get(refs[15], timeout=0.05)
    # The thread that makes room needs the GIL.
    threading.Timer(0.05, views.clear).start()
    assert are_intact(store, refs[:16]) and are_intact(store, refs)


def test_names_nested_refs_and_pickles_reach_what_is_on_disk(store, fork):
    store.put({"inner": store.put(pattern(1, MIB)), "own": pattern(2, MIB)}, name="outer")
    pickled = pickle.dumps(kept := store.put(pattern(3, MIB)))
    push_out(store, 3 * MIB)

    def read():
        outer = store.get("outer", writable=True)
        outer["own"] += 1
        return is_pattern(store.get(outer["inner"]), 1), is_pattern(outer["own"], 3)

    assert fork(read).finish() == (True, True)
    push_out(store, 3 * MIB)
    assert is_pattern(store.get("outer")["own"], 2) and pickle.loads(pickled) == kept
    assert is_pattern(store.get(pickle.loads(pickled)), 3)


@pytest.mark.parametrize("nbytes", [12 * KIB, MIB])
def test_a_queue_holds_more_than_the_store_and_delivers_what_it_has_no_room_for(store, nbytes):
    queue, count = ebbtide.Queue(store=store), 2 * LIMIT // nbytes
    for seed in range(count):
        queue.put(pattern(seed, nbytes))
    views = []
    for size in [MIB, 4000]:
        with contextlib.suppress(ebbtide.StoreFull):
            while True:
                views.append(store.create(size, "uint8", timeout=0))
    for seed in range(count):
        message = queue.get_nowait()
        message += 1
        assert is_pattern(message, seed + 1)
        if seed == 3:
            views.clear()


def test_a_queue_that_has_filled_the_store_behind_a_spilled_message_drains(store):
    queue = ebbtide.Queue(store=store)
    queue.put(pattern(1, MIB))
    with pytest.raises(ebbtide.StoreFull):
        while True:
            queue.put(bytes(3000), timeout=0)
    assert is_pattern(queue.get_nowait(), 1) and queue.get_nowait() == bytes(3000)


def test_a_message_may_be_larger_than_the_store(store):
    queue = ebbtide.Queue(store=store)
    queue.put([pattern(seed, MIB) for seed in range(24)])
    assert [is_pattern(part, seed) for seed, part in enumerate(queue.get())] == [True] * 24


def test_a_waiting_receiver_does_not_keep_the_message_that_another_won(store):
    queue, together = ebbtide.Queue(store=store), threading.Barrier(2)
    queue.put(pattern(1, 10 * MIB))
    push_out(store, 10 * MIB)

    def receive():
        together.wait()
        return len(queue.get(timeout=PATIENCE))

    with ThreadPoolExecutor(2) as threads:
        receivers = [threads.submit(receive) for _ in range(2)]
        assert eventually(lambda: any(receiver.done() for receiver in receivers), PATIENCE)
        # Sooner than the loser's wait for room would end.
        was_freed = eventually(lambda: store.stats()["live_bytes"] < MIB, 8)
        queue.put(b"")
    assert was_freed and sorted(r.result() for r in receivers) == [0, 10 * MIB // 8]


def test_batches_in_a_frameworks_pipe_stay_off_the_disk(tmp_path):
    source = """
        import ebbtide, multiprocessing, numpy as np, support
        store, queue = ebbtide.connect(), multiprocessing.SimpleQueue()
        for number in range(4):
            queue.put(np.full(1 << 20, number, np.uint8))
        refs = [store.put(np.ones(1 << 20, np.uint8)) for _ in range(64)]
        assert store.stats()["spilled_bytes"] > 48 << 20
        support.kill_keeper(store)
        assert all((queue.get() == number).all() for number in range(4))
    """
    prefix = [
        "env",
        "--chdir",
        tmp_path,
        EBBTIDE,
        "run",
        "--limit",
        "16MiB",
        "--spill-dir",
        "relative",
        "--",
    ]
    paths = {"PYTHONPATH": str(Path(__file__).parent.parent)}
    assert python(source, prefix=prefix, env=paths, timeout=PATIENCE).stderr == ""


def test_readers_and_writers_that_race_and_die_see_only_whole_objects(store, fork):
    sizes = [6000, 50_000, 300_000, MIB]
    refs = [store.put(pattern(seed, sizes[seed % 4])) for seed in range(160)]

    def work(seed):
        choose = random.Random(seed).randrange
        while True:
            number = choose(len(refs))
            assert is_pattern(store.get(refs[number], writable=bool(choose(2))), number)
            if not choose(4):
                refs[number] = store.put(pattern(number, sizes[choose(4)]))

    workers = [fork(work, seed).begin() for seed in range(3)]
    for seed in range(3, 30):
        time.sleep(0.05)
        oldest = workers.pop(0)
        assert not oldest.has_answered(), oldest.result()
        oldest.kill()
        workers.append(fork(work, seed).begin())
    for worker in workers:
        worker.kill()
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda _: are_intact(store, refs), range(3)))
    refs.clear()
    assert eventually(lambda: store.trim() or kernel_bytes(keeper_of(store)) < MIB, PATIENCE)
    assert store.stats()["spilled_bytes"] == 0


def test_killed_in_mid_spill_it_leaves_no_file_and_views_stay_valid(tmp_path):
    socket, directory = tmp_path / "store.sock", tmp_path / "spill"
    with serving(socket, "--limit", "16MiB", "--spill-dir", directory) as server:
        store = ebbtide.connect(socket)
        refs = put_many(store, 32)
        view = store.get(refs[0])
        assert spill_files(server.pid)[0].stat().st_nlink == 0
        threading.Timer(0.05, server.kill).start()
        with pytest.raises(ebbtide.StoreGone):
            while True:
                refs.append(store.put(view))
    assert is_pattern(view, 0) and not list(directory.iterdir()) and not is_running(server.pid)
    with pytest.raises(ebbtide.StoreGone):
        store.get(refs[1])


def test_a_full_disk_is_a_clear_error_and_loses_nothing():
    said = python(PROGRAMS / "fill_the_disk.py", "/dev/shm/spill", prefix=boxed("16m")).stdout
    assert "store's limit" in said and "can be spilled: No space left on device" in said


def test_a_file_system_without_direct_io_or_holes_will_do():
    source = """
        import ebbtide, subprocess
        subprocess.run(["mount", "-t", "ramfs", "ramfs", "/dev/shm"], check=True)
        store = ebbtide.connect(limit="4MiB", spill_dir="/dev/shm", spill_limit="32MiB")
        for size in [30_000, 1 << 20]:
            refs = [store.put(bytes([number % 256]) * size) for number in range((16 << 20) // size)]
            assert all(store.get(ref) == bytes([n % 256]) * size for n, ref in enumerate(refs))
            del refs
    """
    python(source, prefix=boxed())


def test_the_spill_limit_is_a_clear_error_and_loses_nothing(tmp_path):
    store = ebbtide.connect(limit=LIMIT, spill_dir=tmp_path / "spill", spill_limit="8MiB")
    queue = ebbtide.Queue(store=store)
    queue.put(pattern(7, MIB))
    refs = put_until_refused(store, "spill limit (8 MiB) is reached", timeout=0)
    assert 512 * spill_files(keeper_of(store))[0].stat().st_blocks <= 8 * MIB + 64 * KIB
    # With no room in either place, these are the reader's own copies.
    first, message = store.get(refs[0], writable=True), queue.get_nowait()
    assert not is_in_store(first.ctypes.data) and message.ctypes.data % 64 == 0
    first += 1
    assert is_pattern(first, 1) and is_pattern(message, 7) and are_intact(store, refs)


@contextlib.contextmanager
def served_with(tmp_path, fault, call="pwrite64"):
    """A store whose use of the disk goes through strace's fault injection."""
    tracer = strace("-f", "-o", os.devnull, "-e", f"trace={call}", "-e", f"inject={call}:{fault}")
    options = ["--socket", tmp_path / "s", "--limit", "16MiB", "--spill-dir", tmp_path / "spill"]
    with started([*tracer, EBBTIDE, "serve", *options]) as server:
        assert "serving at" in server.stderr.readline()
        yield ebbtide.connect(tmp_path / "s")


def test_a_disk_that_fails_is_a_clear_error_and_loses_nothing(tmp_path):
    with served_with(tmp_path, "error=EIO:when=5+") as store:
        refs = put_until_refused(store, "Input/output error", timeout=0.1)
        assert store.stats()["spilled_bytes"] > 0 and are_intact(store, refs)


def test_a_disk_that_hangs_stalls_only_those_who_need_it(tmp_path):
    with served_with(tmp_path, "delay_enter=600s") as store:
        refs = put_many(store, 15)
        with pytest.raises(ebbtide.StoreFull, match="still writing"):
            store.put(pattern(0, MIB), timeout=0)
        assert are_intact(store, refs) and store.stats()["objects"] == 15


def test_an_interrupted_receiver_leaves_the_message_in_its_queue(tmp_path, fork):
    def receive():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            queue.get()
        assert is_pattern(queue.get_nowait(), 1)

    with served_with(tmp_path, "delay_enter=500ms:when=1", "pread64") as store:
        queue = ebbtide.Queue(store=store)
        queue.put(pattern(1, MIB))
        push_out(store, MIB)
        fork(receive).finish()


@pytest.mark.parametrize("step", [1, -1], ids=["plain", "strided"])
def test_a_message_in_parts_outlasts_a_receiver_that_has_no_memory(cgroup, store, fork, step):
    queue = ebbtide.Queue(store=store)
    # Nothing but its ticket holds the first part.
    queue.put([store.put(b"kept"), pattern(1, 12 * MIB)[::step]])
    queue.put("next")
    push_out(store, 12 * MIB)
    store.trim()

    def receive():
        cgroup.enter()
        cgroup.set_limit(32 * MIB)
        for _ in range(2):
            with pytest.raises(ebbtide.StoreFull, match="container's memory limit"):
                queue.get()
        assert queue.qsize() == 2
        cgroup.set_limit(512 * MIB)
        if not (child := os.fork()):
            os._exit(queue.qsize())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        ref, array = queue.get_nowait()
        assert store.get(ref) == b"kept" and is_pattern(array[::step], 1)
        assert queue.get_nowait() == "next" and queue.empty()

    fork(receive).finish()
    store.trim()


@pytest.mark.parametrize("way", ["ref", "view handed to a child"])
def test_signal_handlers_run_while_an_object_is_awaited_from_disk(store, fork, way):
    ref, keeper = store.put(pattern(1, MIB)), keeper_of(store)
    load, arguments = views.reduce_array(store.get(ref))
    push_out(store, MIB)

    def read():
        signal.signal(signal.SIGALRM, lambda *_: os.kill(keeper, signal.SIGCONT))
        os.kill(keeper, signal.SIGSTOP)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        return is_pattern(store.get(ref) if way == "ref" else load(*arguments), 1)

    try:
        assert fork(read).finish()
    finally:
        os.kill(keeper, signal.SIGCONT)


@pytest.mark.parametrize("spill_limit", [None, "4MiB"], ids=["into the store", "into a copy"])
def test_damaged_data_is_never_returned(tmp_path, spill_limit):
    store = ebbtide.connect(limit=LIMIT, spill_dir=tmp_path / "spill", spill_limit=spill_limit)
    queue = ebbtide.Queue(store=store)
    queue.put(pattern(0, MIB))
    queue.put("next")
    refs = put_many(store, 1)
    push_out(store, 2 * MIB, fillers=16)
    refs += [store.put(pattern(seed, MIB)) for seed in range(1, 17)]
    with contextlib.suppress(ebbtide.StoreFull):
        refs.append(store.put(pattern(17, MIB), timeout=0))
    with spill_files(keeper_of(store))[0].open("r+b") as file:
        data = file.read()
        file.seek(data.index(pattern(0, MIB)[999].tobytes()))
        file.write(b"!")
        file.seek(data.rindex(pattern(0, MIB)[999].tobytes()))
        file.write(b"!")
    for read in [queue.get_nowait, lambda: store.get(refs[0]), lambda: store.get(refs[0])]:
        with pytest.raises(ebbtide.ObjectGone, match="damaged"):
            read()
    assert queue.get_nowait() == "next"
    assert all(is_pattern(store.get(ref), seed) for seed, ref in enumerate(refs) if seed)


def test_each_tenant_spills_to_its_own_file_and_its_own_part_of_the_disk(node, fork):
    def overrun(tenant):
        store = node.join(tenant)
        _refs, why = fill(store, MIB - 4096, until="spill limit")
        yield store.stats()["spilled_bytes"] // MIB, why
        yield len(fill(store, MIB - 4096, until="spill limit")[0])

    def write(spill):
        quotas = {"a": {"limit": "8MiB"}, "b": {"limit": "16MiB"}}
        node.write("32MiB", more=f"[spill]\n{spill}", **quotas)

    write('dir = "spill"\nlimit = "24MiB"')
    with node.running():
        a, b = fork(overrun, "a"), fork(overrun, "b")
        (a_mib, why), (b_mib, _) = a.step(), b.step()
        assert (a_mib, b_mib) == (7, 15) and "spill limit (8 MiB)" in why
        assert len(spill_files(node.server.pid)) == 2
        write('dir = "elsewhere"')
        assert "needs a restart" in node.reload()
        write('dir = "spill"\nlimit = "48MiB"')
        node.reload()
        assert a.step() == 8


def test_a_tenant_reads_back_at_its_limit_of_objects_and_below_an_objects_size(node, fork):
    def use():
        store = node.join("a")
        large, small = store.put(pattern(1, 3 * MIB // 2)), store.put(pattern(2, 5000))
        refs, _ = fill(store, 5000, until="limit of 4096 objects")
        yield is_pattern(store.get(small), 2)
        refs.clear()
        yield is_pattern(store.get(large), 1)

    spill = '[spill]\ndir = "spill"'
    node.write("32MiB", more=spill, a={"limit": "2MiB"})
    with node.running():
        assert (actor := fork(use)).step()
        node.write("32MiB", more=spill, a={"limit": "1MiB"})
        node.reload()
        assert actor.step()
