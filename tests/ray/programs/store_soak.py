"""Self-checking objects come and go, while Ray spills, workers die and readers hold views.

It is meant for `ebbtide run --ray --retain 0`, under which pages go back all the time.
"""

import argparse
import json
import os
import random
import time

import numpy as np
import ray
from local_node import MIB, held_bytes, raylet, start, wait_to_hold
from ray._private.internal_api import node_stats

STORE_MIB = 160
SECONDS = 120


def filled(seed, words):
    """No word is zero, which is what a returned page reads as."""
    return np.arange(1, words + 1, dtype=np.uint64) * np.uint64(2 * seed + 1)


def check(array, seed, words):
    assert np.array_equal(array, filled(seed, words)), f"wrong bytes in object {seed}"


@ray.remote(max_retries=-1)
def make(seed, words, fatal_marker=None):
    if fatal_marker and not os.path.exists(fatal_marker):
        open(fatal_marker, "w").close()
        view = ray.get(ray.put(filled(seed, words)))  # noqa: F841
        os.kill(os.getpid(), 9)
    return filled(seed, words)


@ray.remote(num_cpus=0)
class Reader:
    """Keeps views, long after their refs have gone."""

    def __init__(self):
        self.views = []

    def hold(self, array, seed, words):
        self.views = [*self.views[-3:], (array, seed, words)]
        for view in self.views:
            check(*view)


def soak(rounds, chance):
    objects, reader = {}, Reader.remote()
    counts = {"objects": 0, "kills": 0, "ebbs": 0}
    for number in range(rounds):
        # The tide rises past the store's size, and falls to nearly nothing.
        wanted_bytes = STORE_MIB * MIB * [0.3, 0.1, 0.6, 0.05, 1.3, 0.1][number % 6]
        is_deadly = number % 6 == 2
        while 8 * sum(words for _, words in objects.values()) < wanted_bytes:
            seed = counts["objects"] = counts["objects"] + 1
            words = int(12_800 * 160 ** (chance.random() ** 3))
            if is_deadly:
                marker = os.path.join(os.environ["RAY_TMPDIR"], f"killed-{seed}")
                ref, is_deadly = make.remote(seed, words, marker), False
                ray.kill(reader)
                reader = Reader.remote()
                counts["kills"] += 2
            else:
                ref = make.remote(seed, words) if seed % 4 == 0 else ray.put(filled(seed, words))
            objects[seed] = ref, words
        ray.wait([ref for ref, _ in objects.values()], num_returns=len(objects), fetch_local=False)
        before_bytes = held_bytes()
        for seed in chance.sample(sorted(objects), len(objects)):
            ref, words = objects[seed]
            check(ray.get(ref, timeout=SECONDS), seed, words)
            if chance.random() < 0.03:
                ray.get(reader.hold.remote(ref, seed, words), timeout=SECONDS)
            if chance.random() < 0.8:
                del objects[seed]
        time.sleep(chance.uniform(0, 0.6))
        counts["ebbs"] += held_bytes() < before_bytes
    ray.get(reader.hold.remote(filled(0, 1), 0, 1), timeout=SECONDS)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    start(STORE_MIB)
    print("started", flush=True)
    report = soak(options.rounds, random.Random(options.seed))
    # Too large for the store, so it falls back to disk.
    words = (STORE_MIB + 8) * MIB // 8
    check(ray.get(ray.put(filled(1, words))), 1, words)
    survivors = [ray.get(ray.put(filled(seed, 12_800))) for seed in range(320)][::16]
    wait_to_hold(20 * (12_800 * 8 + 3 * 4096) + MIB)
    for index, view in enumerate(survivors):
        check(view, 16 * index, 12_800)
    [node] = ray.nodes()
    stats = node_stats(node["NodeManagerAddress"], node["NodeManagerPort"], False).store_stats
    has_jemalloc = any("libjemalloc" in mapping.path for mapping in raylet().memory_maps())
    report.update(ray=ray.__version__, spilled_bytes=stats.spilled_bytes_total)
    print(json.dumps({**report, "has_jemalloc": has_jemalloc}))


if __name__ == "__main__":
    main()
