"""Many objects and many processes, at no cost in descriptors, mappings or system calls."""

import os
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from support import KIB, descriptor_count, mappings, python, strace

PROGRAMS = Path(__file__).with_name("programs")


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


@pytest.mark.parametrize("descriptors", [0, 256], ids=["usual ulimit", "ulimit -n 256"])
def test_five_hundred_processes(descriptors):
    python(PROGRAMS / "crowd.py", 500, descriptors)


def test_a_child_beyond_the_limit_on_processes_keeps_its_views_and_gets_an_error():
    assert python(PROGRAMS / "too_many_children.py").stdout == "1022 8\n"


def test_children_that_come_and_go_never_use_up_the_limit_on_processes():
    python(PROGRAMS / "children_come_and_go.py")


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
