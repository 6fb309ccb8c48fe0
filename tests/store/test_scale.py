"""Many objects and many processes, at no cost in descriptors, mappings or system calls."""

import os

import numpy as np
import pytest

import ebbtide
from support import KIB, descriptor_count, mappings, python, strace


@pytest.mark.parametrize("writable", [False, True])
def test_small_objects_cost_no_mapping_or_descriptor(store, writable):
    before = len(mappings()), descriptor_count()
    views = [store.get(store.put(np.array([n])), writable=writable) for n in range(100_000)]
    assert len(mappings()) < before[0] + 200 and descriptor_count() <= before[1]
    assert np.array_equal(np.concatenate(views), np.arange(100_000))


def test_more_writable_views_than_a_process_can_have_mappings(store):
    ref = store.put(np.zeros(64 * KIB, np.uint8))
    before = len(mappings())
    views = [store.get(ref, writable=True) for _ in range(10_000)]
    assert len(mappings()) < before + 9000
    views[0][0] = views[-1][0] = 1
    assert sum(int(view[0]) for view in views) == 2


def test_a_million_objects(store):
    refs = [store.put(b"%d" % number) for number in range(1_000_000)]
    assert store.stats()["objects"] == len(refs)
    assert all(store.get(ref) == b"%d" % number for number, ref in enumerate(refs))
    del refs
    assert store.stats()["objects"] == 0


CROWD = """
    import ebbtide, os, resource, sys
    count, descriptors = map(int, sys.argv[1:])
    if descriptors:
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    store, replies = ebbtide.connect(), ebbtide.Queue()
    shared = store.put(b"shared")
    until_released, release = os.pipe()
    for number in range(count):
        if os.fork() == 0:
            os.close(release)
            try:
                own = store.put(store.get(shared) + b"%d" % number, name=str(number))
                replies.put(own)
                os.read(until_released, 1)
                store.delete(str(number))
            except BaseException as error:
                os._exit(print(error, file=sys.stderr, flush=True) or 1)
            os._exit(0)
    got = {store.get(replies.get(timeout=60)) for _ in range(count)}
    assert got == {b"shared%d" % number for number in range(count)}
    assert store.stats()["members"] == count + 1
    os.close(release)
    assert not any(os.wait()[1] for _ in range(count))
    stats = store.stats()
    assert (stats["members"], stats["objects"]) == (1, 1), stats
"""


@pytest.mark.parametrize("descriptors", [0, 256], ids=["usual ulimit", "ulimit -n 256"])
def test_five_hundred_processes(descriptors):
    python(CROWD, 500, descriptors)


def test_a_child_beyond_the_limit_on_processes_keeps_its_views_and_gets_an_error():
    source = """
        import ebbtide, os, pickle
        store = ebbtide.connect()
        view = store.get(store.put([pickle.PickleBuffer(b"inherited")]))[0]
        until_released, release = os.pipe()
        for number in range(1030):
            if os.fork() == 0:
                os.close(release)
                os.read(until_released, 1)
                try:
                    store.put(b"new")
                except ebbtide.StoreFull as error:
                    os._exit(1 if bytes(view) == b"inherited" and "1023" in str(error) else 2)
                os._exit(0 if bytes(view) == b"inherited" else 2)
        del view
        store.trim()
        os.close(release)
        statuses = [os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(1030)]
        print(statuses.count(0), statuses.count(1))
    """
    assert python(source).stdout == "1022 8\n"


def test_children_that_come_and_go_never_use_up_the_limit_on_processes():
    source = """
        import ebbtide, os, signal, time
        # Started early, since a fork waits only a second for the keeper.
        until_told, tell = os.pipe()
        if os.fork() == 0:
            os.close(tell)
            keeper = int(os.read(until_told, 20))
            time.sleep(0.1)
            os._exit(os.kill(keeper, signal.SIGCONT) or 0)
        store = ebbtide.connect()
        keeper = store.stats()["keeper_pid"]
        # However fast this machine forks, the keeper has not looked when the records run out.
        os.kill(keeper, signal.SIGSTOP)
        for number in range(1300):
            if number == 1022:
                os.write(tell, b"%d" % keeper)
            if (child := os.fork()) == 0:
                try:
                    if number >= 1022:
                        store.put(b"new")
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0, number
    """
    python(source)


STEADY = {
    "small array": "store.get(store.put(small))",
    "large array": "store.get(store.put(large))",
    "many leaves": "store.get(store.put([small.copy() for _ in range(50)]))",
    "draft": "store.get(store.create(1 << 16).seal())",
    "small message": "queue.put(small), queue.get()",
    "large message": "queue.put({'x': large}), queue.get()",
}


@pytest.mark.parametrize("kind", STEADY)
def test_steady_state_makes_no_system_call(tmp_path, kind):
    source = f"""
        import ebbtide, numpy as np, os
        store, queue = ebbtide.connect(retain="forever"), ebbtide.Queue()
        small, large = np.ones(16), np.ones(1 << 15)
        for phase in ["warming", "steady"]:
            os.access(phase, 0)
            for _ in range(2000):
                {STEADY[kind]}
        os.access("steady", 0)
    """
    # Where the clock is not readable from user space, that is the machine's cost.
    tracing = strace("-o", tmp_path / "trace", "-e", "trace=!clock_gettime")
    python(source, prefix=tracing)
    calls = (tmp_path / "trace").read_text().split('"steady"')[1].split(os.linesep)[1:-1]
    # A process that is descheduled for a second loses its blocks, and asks once more.
    assert len(calls) < 100, calls[:20]


def test_a_grant_is_used_up_though_many_earlier_blocks_are_still_in_transit(store):
    queue, message = ebbtide.Queue(store=store), bytes(4000)
    for _ in range(6400):
        queue.put(message)
    assert store.stats()["grants"] < 6400 / 32


@pytest.mark.parametrize("nbytes", [64 * KIB, 100 * KIB])
def test_a_growing_producer_of_middling_objects_seldom_asks(store, nbytes):
    refs = [store.put(bytes(nbytes)) for _ in range(640)]
    assert store.stats()["grants"] < len(refs) / 4
