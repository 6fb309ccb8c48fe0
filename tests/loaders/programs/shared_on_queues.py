"""Tensors on pools and queues, which torch shares. Each check is named on the command line."""

import gc
import multiprocessing
import os
import resource
import sys
import time
from pathlib import Path

import torch

FORK = multiprocessing.get_context("fork")
MIB = 1 << 20


def filled(number, elements=3):
    return torch.full((elements,), float(number))


def slab_bytes():
    files = {}
    for path in Path("/proc/self/fd").iterdir():
        if path.exists() and "torch-shared" in os.readlink(path):
            files[path.stat().st_ino] = path.stat().st_blocks * 512
    return sum(files.values())


def thousands_need_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    with FORK.Pool(2) as pool:
        small = pool.map_async(fifty, range(40), 1).get(60)
        large = pool.starmap_async(filled, [(n, 100_000) for n in range(300)], 1).get(60)
    assert [int(tensor[0]) for part in small for tensor in part] == list(range(2000))
    assert all(tensor.eq(n).all() and tensor.is_shared() for n, tensor in enumerate(large))


def fifty(task):
    return [filled(50 * task + n) for n in range(50)]


def add_one(tensor):
    tensor.share_memory_().add_(1)


def add_one_from(end):
    add_one(end.recv())


def they_stay_shared_wherever_they_go():
    tensor = filled(0, 6)
    alias = tensor[2:]
    with FORK.Pool(1) as pool:
        pool.apply(add_one, [tensor])
        assert tensor.is_shared() and alias.is_shared()
        pool.apply(add_one, [alias])
        torch.multiprocessing.set_sharing_strategy("file_system")
        pool.apply(add_one, [tensor])
    ours, theirs = FORK.Pipe()
    ours.send(tensor)
    spawn = multiprocessing.get_context("spawn")
    for child in (
        FORK.Process(target=add_one_from, args=[theirs]),
        FORK.Process(target=add_one, args=[tensor]),
        spawn.Process(target=add_one, args=[tensor]),
    ):
        child.start()
        child.join()
    assert tensor.tolist() == [5, 5, 6, 6, 6, 6]
    try:
        tensor.resize_(1000)
    except RuntimeError:
        return
    sys.exit("a resize has unshared it")


def a_kept_one_does_not_hold_the_others():
    with FORK.Pool(1) as pool:
        results = (pool.apply(filled, [n, MIB // 4]) for n in range(100))
        kept = [tensor for n, tensor in enumerate(results) if n % 25 == 0]
        pool.apply(gc.collect)
    assert [tensor.unique().tolist() for tensor in kept] == [[0], [25], [50], [75]]
    assert 4 * MIB <= slab_bytes() < 6 * MIB


def sum_when_told(tensors, told, sums):
    told.wait()
    sums.put(float(tensors[0].sum()))


def keep(tensor, kept=[]):  # noqa: B006
    kept.append(tensor)
    return float(kept[0].sum())


def a_third_holder_keeps_its_bytes():
    with FORK.Pool(1) as maker, FORK.Pool(1) as keeper:
        forked, told, sums = [maker.apply(filled, [1, 5000])], FORK.Event(), FORK.SimpleQueue()
        FORK.Process(target=sum_when_told, args=[forked, told, sums]).start()
        keeper.apply(keep, [maker.apply(filled, [2, 5000])])
        forked.clear()
        maker.apply(gc.collect)
        keeper.apply(time.sleep, [0])
        gc.collect()
        told.set()
        assert (sums.get(), keeper.apply(keep, [None])) == (5000, 10_000)


def names_give_way_in_a_full_dev_shm():
    torch.multiprocessing.set_sharing_strategy("file_system")
    queue = FORK.SimpleQueue()
    sender = FORK.Process(target=queue.put, args=[filled(7)])
    sender.start()
    sender.join()
    assert queue.get().tolist() == [7, 7, 7]
    sizes = [MIB // 4] * 100 + [3 * MIB, 20 * MIB]
    with FORK.Pool(2) as pool:
        kept = pool.starmap_async(filled, enumerate(sizes), 1).get(60)
        kept.append(filled(len(kept), 20 * MIB).share_memory_())
        pool.map_async(add_one, kept, 1).get(60)
    assert all(tensor.eq(n + 1).all() for n, tensor in enumerate(kept))
    before = slab_bytes()
    filled(0, MIB).share_memory_()
    assert slab_bytes() < before + MIB


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        child = FORK.Process(target=globals()[name])
        child.start()
        child.join()
        print(name, child.exitcode)
