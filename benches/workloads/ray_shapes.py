"""Unmodified Ray programs that check their results, and print a rate and what /dev/shm holds."""

import json
import multiprocessing
import random
import shutil
import statistics
import sys
import time

import numpy as np
import ray

MIB = 1 << 20
REST_SECONDS = 5


@ray.remote
def make(seed, nbytes):
    return np.full(nbytes // 8, seed, np.int64)


@ray.remote
def intact(array, seed):
    return bool(array.min() == seed == array.max())


def burst(sizes):
    """Objects a second, and their refs."""
    started = time.perf_counter()
    refs = [make.remote(seed, nbytes) for seed, nbytes in enumerate(sizes)]
    assert all(ray.get([intact.remote(ref, seed) for seed, ref in enumerate(refs)]))
    return len(sizes) / (time.perf_counter() - started), refs


def after_a_rest(rate, live_bytes):
    time.sleep(REST_SECONDS)
    held_bytes = shutil.disk_usage("/dev/shm").used
    return {"rate": rate, "live_mib": live_bytes / MIB, "held_mib": held_bytes / MIB}


def mixed():
    chance = random.Random(0)
    sizes = [int(100 * 1024 * 164 ** chance.random() ** 2) for _ in range(600)]
    rate, refs = burst(sizes)
    refs = refs[::16]
    return after_a_rest(rate, sum(sizes[::16]))


def spilling():
    return after_a_rest(burst(64 * [16 * MIB])[0], 0)


def data():
    def widen(batch):
        return {"x": np.broadcast_to(batch["id"][:, None], (len(batch["id"]), MIB // 8)).copy()}

    def job(blocks, rows):
        started = time.perf_counter()
        dataset = ray.data.range(rows, override_num_blocks=blocks)
        # Stages that reserve different amounts are not fused.
        dataset = dataset.map_batches(widen, batch_size=None)
        dataset = dataset.map_batches(lambda b: {"x": b["x"] + 1}, batch_size=None, num_cpus=0.9)
        sums = dataset.map_batches(lambda b: {"sum": [b["x"].sum()]}, batch_size=None, num_cpus=0.8)
        assert sum(row["sum"] for row in sums.iter_rows()) == rows * (rows + 1) // 2 * MIB // 8
        return blocks / (time.perf_counter() - started)

    job(4, 4)
    return after_a_rest(job(64, 2048), 0)


def client(pipe):
    """A driver of its own, which starts far sooner than an actor does."""
    ray.init(pipe.recv(), log_to_driver=False, logging_level="ERROR")
    array = np.ones(4 * MIB, np.uint8)
    while True:
        (count, start_at), refs, seconds = pipe.recv(), [], []
        for due in sorted(start_at + random.uniform(0, 2) for _ in range(count)):
            time.sleep(max(0, due - time.time()))
            started = time.perf_counter()
            refs.append(ray.put(array))
            seconds.append(time.perf_counter() - started)
        del refs
        pipe.send(seconds)


def fork_client():
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=client, args=[theirs], daemon=True).start()
    return ours


def clients(pipes, address):
    """Each wave starts while the pages of the one before are going back."""
    for pipe in pipes:
        pipe.send(address)
        pipe.send((1, 0))
        pipe.recv()
    seconds = []
    for count, rest_seconds in [(3, 0), (1, 2), (3, 3), (2, 0), (3, 5)]:
        start_at = time.time() + rest_seconds
        for pipe in pipes:
            pipe.send((count, start_at))
        for pipe in pipes:
            seconds += pipe.recv()
    return {"median": statistics.median(seconds), "p99": statistics.quantiles(seconds, n=100)[-1]}


if __name__ == "__main__":
    shape = {f.__name__: f for f in (mixed, spilling, data, clients)}[sys.argv[1]]
    # A process that has joined Ray cannot fork.
    pipes = [fork_client() for _ in range(64 if shape is clients else 0)]
    node = ray.init(
        "local",
        num_cpus=2,
        object_store_memory=(512 if shape is spilling else 2048) * MIB,
        include_dashboard=False,
        log_to_driver=False,
    )
    burst(8 * [MIB])
    print(json.dumps(clients(pipes, node.address_info["address"]) if pipes else shape()))
