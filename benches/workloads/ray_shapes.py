"""Unmodified Ray programs that check their results, and print a rate and what /dev/shm holds."""

import json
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


def recurring():
    rates = []
    for _ in range(5):
        rates.append(burst(64 * [16 * MIB])[0])
        time.sleep(4)
    return {"rate": statistics.median(rates[2:])}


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


def clients():
    """Each wave starts while the pages of the one before are going back."""

    @ray.remote(num_cpus=0)
    class Client:
        def wave(self, count, start_at):
            array, refs, seconds = np.ones(4 * MIB, np.uint8), [], []
            for due in sorted(start_at + random.uniform(0, 2) for _ in range(count)):
                time.sleep(max(0, due - time.time()))
                started = time.perf_counter()
                refs.append(ray.put(array))
                seconds.append(time.perf_counter() - started)
            return seconds

    crowd, seconds = [Client.remote() for _ in range(64)], []
    ray.get([client.wave.remote(1, 0) for client in crowd])
    for count, rest_seconds in [(3, 0), (1, 2), (3, 3), (2, 0), (3, 5)]:
        start_at = time.time() + rest_seconds
        for own in ray.get([client.wave.remote(count, start_at) for client in crowd]):
            seconds += own
    return {"median": statistics.median(seconds), "p99": statistics.quantiles(seconds, n=100)[-1]}


if __name__ == "__main__":
    shape = {f.__name__: f for f in (recurring, mixed, spilling, data, clients)}[sys.argv[1]]
    store_bytes = (512 if shape is spilling else 2048) * MIB
    ray.init(
        "local",
        num_cpus=2,
        object_store_memory=store_bytes,
        include_dashboard=False,
        log_to_driver=False,
    )
    burst(8 * [MIB])
    print(json.dumps(shape()))
