"""P4: `kill -9` blocks nobody, and frees what only the dead process held."""

import contextlib
import os
import queue as stock_queue
import random
import select
import signal
import time
import uuid
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from cgroups import memory_cgroup
from patterns import is_pattern, pattern
from support import (
    KIB,
    MIB,
    PATIENCE,
    assert_empties,
    eventually,
    is_running,
    keeper_of,
    processes_with,
    python,
)

HOLDS = {
    "ref": lambda store, block: store.put(block),
    "view": lambda store, block: store.get(store.put(block)),
    "writable view": lambda store, block: store.get(store.put(block), writable=True),
    "draft": lambda store, block: store.create(block.shape, block.dtype),
    "nested ref": lambda store, block: store.put([store.put(block)]),
    "queue": lambda store, block: [queue := ebbtide.Queue(store=store), queue.put(block)],
}


@pytest.mark.parametrize("kind", HOLDS)
def test_what_only_the_dead_held_is_free_within_a_second(fork, kind):
    store, block = ebbtide.connect(limit="64MiB"), np.ones(40 * MIB, np.uint8)

    def hold():
        _held = HOLDS[kind](store, block)
        yield

    holder = fork(hold)
    holder.step()
    with pytest.raises(ebbtide.StoreFull):
        store.put(block, timeout=0)
    holder.kill()
    store.put(block, timeout=1)


def test_a_surviving_child_does_not_keep_what_its_parent_took_after_the_fork(fork):
    store, block = ebbtide.connect(limit="64MiB"), np.ones(40 * MIB, np.uint8)

    def hold():
        child = os.fork()
        if child == 0:
            time.sleep(PATIENCE)
            os._exit(0)
        _held = store.put(block)
        yield child

    holder = fork(hold)
    child = holder.step()
    try:
        holder.kill()
        store.put(block, timeout=1)
    finally:
        os.kill(child, signal.SIGKILL)


def test_exec_lets_go_as_death_does(fork):
    store, block = ebbtide.connect(limit="64MiB"), np.ones(40 * MIB, np.uint8)

    def hold():
        _held = store.put(block)
        yield
        os.execlp("sleep", "sleep", "600")

    holder = fork(hold)
    holder.step()
    holder.begin()
    store.put(block, timeout=PATIENCE)


def test_a_member_that_dies_with_a_reply_unread_leaves_no_descriptor_in_the_keeper(store, fork):
    def sockets_of(pid):
        found = {}
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found[os.readlink(path)] = int(path.name)
        return {target: fd for target, fd in found.items() if target.startswith("socket:")}

    def be_hung_up_on():
        inherited = sockets_of("self")
        store.stats()
        [link] = [fd for target, fd in sockets_of("self").items() if target not in inherited]
        os.write(link, b"\xff" * 64)
        hang_up = select.poll()
        hang_up.register(link, select.POLLRDHUP)
        yield hang_up.poll(1000 * PATIENCE)

    keeper = keeper_of(store)
    before, member = sockets_of(keeper), fork(be_hung_up_on)
    assert member.step()
    member.kill()
    # The keeper may have been about to close the connection that started it.
    assert eventually(lambda: sockets_of(keeper).keys() <= before.keys(), PATIENCE)


def test_writers_that_die_unsealed_leave_nothing(fork):
    store = ebbtide.connect(limit="256MiB")

    def write_half():
        draft = store.create(64 * MIB, "uint8", timeout=1)
        draft.array[: 32 * MIB] = 1
        yield
        draft.seal(name="partial")

    for _ in range(100):
        writer = fork(write_half)
        writer.step()
        writer.kill()
    assert store.names() == []
    assert_empties(store)


def test_writers_that_die_while_their_pages_are_backed_leave_nothing(store, fork):
    for round in range(20):
        writer = fork(lambda: store.create(400 * MIB, "uint8") and signal.pause()).begin()
        time.sleep(0.003 * round)
        writer.kill()
        store.trim()
    assert_empties(store)


def test_shmem_returns_to_its_baseline_each_time_a_job_is_killed(fork):
    def job():
        cgroup.enter()
        store = ebbtide.connect(limit="1GiB")
        store.create(512 * MIB, "uint8").seal(name="held")
        yield

    with memory_cgroup(2048 * MIB) as cgroup:
        for _ in range(20):
            actor = fork(job)
            try:
                actor.step()
                assert eventually(lambda: cgroup.shmem_bytes() >= 511 * MIB, PATIENCE)
            finally:
                actor.kill()
            # The kernel batches its counts.
            assert eventually(lambda: cgroup.shmem_bytes() < MIB, PATIENCE)


def test_a_killed_job_leaves_no_process_and_no_file(tmp_path):
    source = """
        import ebbtide, multiprocessing, os
        stores = ebbtide.connect(), ebbtide.connect(limit="64MiB")
        for store in stores:
            store.put(bytes(1 << 24), name="named")
            print(store.stats()["keeper_pid"], flush=True)
        queue = ebbtide.Queue()
        multiprocessing.get_context("fork").Process(target=queue.get).start()
        os.killpg(0, 9)
    """
    marker = uuid.uuid4().hex
    environment = {"MARKER": marker, "TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    result = python(source, env=environment, cwd=tmp_path, start_new_session=True, check=False)
    keepers = result.stdout.split()
    assert len(keepers) == 2, result.stderr
    assert eventually(lambda: not any(map(is_running, keepers)), PATIENCE)
    assert eventually(lambda: not processes_with(marker), PATIENCE)
    assert not list(tmp_path.iterdir())


def test_what_a_killed_job_had_in_transit_leaves_a_served_store(served):
    source = """
        import ebbtide, os
        from multiprocessing.reduction import ForkingPickler
        queue = ebbtide.Queue()
        queue.put(bytes(1 << 24))
        ref = ebbtide.put(bytes(1 << 24))
        never_read = [ForkingPickler.dumps(sent) for sent in (ref, ref, queue)]
        os.kill(os.getpid(), 9)
    """
    store = ebbtide.connect(served)
    assert python(source, env={"EBBTIDE_SOCKET": str(served)}, check=False).returncode == -9
    assert eventually(lambda: store.stats()["objects"] == 0, PATIENCE)
    assert_empties(store)


def keep_busy(store, queue, seed):
    """Produces, consumes and forks at random, checking all that it holds, until it is killed."""
    dice, held, is_twin = random.Random(seed), [], False

    def keep(array):
        assert is_pattern(array)
        if array.flags.writeable:
            array[:] = pattern(dice.getrandbits(60), array.nbytes)
        held.append((array, int(array[0])))

    os.setpgid(0, 0)
    yield
    while not is_twin or dice.random() > 0.02:
        value = pattern(dice.getrandbits(60), dice.choice([64, 3 * KIB, 20 * KIB, 70 * KIB, MIB]))
        name = f"name {dice.randrange(4)}"
        with contextlib.suppress(stock_queue.Empty, stock_queue.Full, KeyError):
            match dice.randrange(9):
                case 0 | 1:
                    queue.put_nowait(dice.choice([value, [value], store.put(value)]))
                case 2 | 3:
                    message = queue.get_nowait()
                    message = store.get(message) if isinstance(message, ebbtide.Ref) else message
                    keep(message[0] if isinstance(message, list) else message)
                case 4:
                    store.put([store.put(value)], name=name)
                case 5:
                    keep(store.get(store.get(name)[0], writable=dice.random() < 0.5))
                case 6:
                    draft = store.create(value.shape, value.dtype)
                    draft.array[:] = value
                    keep(store.get(draft.seal()))
                case 7 if dice.random() < 0.2:
                    store.trim()
                case 8 if dice.random() < 0.1 and not is_twin:
                    is_twin = os.fork() == 0
                    dice.seed(dice.getrandbits(60) + is_twin)
        assert all(is_pattern(array, seed) for array, seed in held)
        if len(held) > 4:
            del held[dice.randrange(len(held))]
    os._exit(0)


@pytest.mark.parametrize("seed", range(2))
def test_producers_and_consumers_killed_and_forked_at_random(store, fork, seed):
    dice, queue = random.Random(seed), ebbtide.Queue(16, store=store)

    def start():
        actor = fork(keep_busy, store, queue, dice.getrandbits(60))
        actor.step()
        return actor.begin()

    def end(actor):
        os.killpg(actor.pid, signal.SIGKILL)
        # Only a failure, its own or a twin's, makes it reply.
        with contextlib.suppress(EOFError, ConnectionResetError):
            actor.result()
        assert actor.wait() == -signal.SIGKILL

    actors = [start() for _ in range(4)]
    for _ in range(60):
        time.sleep(dice.random() * 0.04)
        end(actors.pop(dice.randrange(len(actors))))
        actors.append(start())
    for actor in actors:
        end(actor)
    while not queue.empty():
        queue.get_nowait()
    queue.put("still works")
    assert queue.get_nowait() == "still works"
    queue.close()
    for name in store.names():
        store.delete(name)
    assert eventually(lambda: store.stats()["members"] == 1, PATIENCE)
    assert_empties(store)
