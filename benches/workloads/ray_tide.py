"""An unmodified Ray program whose demand comes and goes. Prints its rates and the memory held.

Tasks make arrays and others check them. In the rest after a burst, one in sixteen stays alive.
"""

import argparse
import json
import time

import numpy as np
import ray

MIB = 1 << 20


def shmem_mib():
    with open("/proc/meminfo") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("Shmem:")) / 1024


@ray.remote
def make(seed, mib):
    return np.full(mib * MIB // 8, seed, np.int64)


@ray.remote
def intact(array, seed):
    return bool(array.min() == seed == array.max())


def rate(count, mib, window):
    """Objects a second, with `window` alive at a time, and the last window's refs by seed."""
    start = time.perf_counter()
    for first in range(0, count, window):
        refs = {seed: make.remote(seed, mib) for seed in range(first, first + window)}
        assert all(ray.get([intact.remote(ref, seed) for seed, ref in refs.items()]))
    return count / (time.perf_counter() - start), refs


def start_ray(store_mib):
    ray.init(
        "local",
        num_cpus=2,
        object_store_memory=store_mib * MIB,
        include_dashboard=False,
        log_to_driver=False,
    )
    rate(8, 1, 4)  # starts the workers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=16, help="the size of one object")
    parser.add_argument("--rest", type=float, default=5, help="seconds")
    args = parser.parse_args()

    base = shmem_mib()
    start_ray(store_mib=2048)
    burst = 1024 // args.mib
    cold, refs = rate(burst, args.mib, burst)
    kept = {seed: ref for seed, ref in refs.items() if seed % 16 == 0}
    del refs
    time.sleep(args.rest)
    held = shmem_mib() - base
    again = rate(burst, args.mib, burst)[0]
    steady = rate(3 * burst, args.mib, 8)[0]
    assert all(ray.get([intact.remote(ref, seed) for seed, ref in kept.items()]))
    rates = {"cold": cold, "after_rest": again, "steady": steady}
    print(
        json.dumps(
            {
                "live_mib": len(kept) * args.mib,
                "held_mib": round(held),
                **{k: round(v, 1) for k, v in rates.items()},
            }
        )
    )


if __name__ == "__main__":
    main()
