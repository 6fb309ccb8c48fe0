"""Usage: python -m soak.outages.pipelines NAME SEED. One of them, with no word of ebbtide.

It checks each batch, and prints its name and whether the batch lay in a store. It runs epoch after
epoch, each with new workers, until its input closes.
"""

import collections
import concurrent.futures
import multiprocessing
import os
import random
import select
import sys

import numpy as np

from soak import cargo
from support import KIB, MIB, is_in_store

BANDS = cargo.bands_between(64 * KIB, 3 * MIB)
WORKERS, AHEAD = 2, 12
# The reader is the slowest, so that batches are always in transit.
STEP_SECONDS = 0.03
KEPT = 2


def batch(key):
    return cargo.noise(key).astype(np.int64)


def answer(key, argument):
    """Arguments are checked too, on their own way through the store."""
    cargo.check_whole(argument.view(np.uint64), key, "an argument")
    return batch(key)


class Batches:
    def __init__(self, keys):
        self._keys = keys

    def __len__(self):
        return len(self._keys)

    def __getitem__(self, index):
        return batch(self._keys[index])


def torch_loader(keys, method):
    import torch

    torch.set_num_threads(1)
    options = {"multiprocessing_context": method, "prefetch_factor": AHEAD // WORKERS}
    for tensor in torch.utils.data.DataLoader(Batches(keys), num_workers=WORKERS, **options):
        yield tensor.numpy()[0]


def grain_loader(keys, _method):
    import absl.flags
    import grain

    absl.flags.FLAGS.mark_as_parsed()
    samples = grain.MapDataset.source(Batches(keys)).to_iter_dataset(grain.ReadOptions(0, 0))
    options = grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=AHEAD // WORKERS)
    for array in samples.batch(1).mp_prefetch(options):
        yield array[0]


def in_order(submit, keys):
    pending = collections.deque()
    for key in keys:
        pending.append(submit(key))
        if len(pending) == AHEAD:
            yield pending.popleft()()
    while pending:
        yield pending.popleft()()


def pool(keys, method):
    with multiprocessing.get_context(method).Pool(WORKERS) as workers:
        yield from in_order(lambda key: workers.apply_async(answer, (key, batch(key))).get, keys)


def executor(keys, method):
    context = multiprocessing.get_context(method)
    with concurrent.futures.ProcessPoolExecutor(WORKERS, context) as workers:
        yield from in_order(lambda key: workers.submit(answer, key, batch(key)).result, keys)


def produce(channel, keys):
    for key in keys:
        channel.put(batch(key))


def queue(keys, method):
    context = multiprocessing.get_context(method)
    channel = context.Queue(AHEAD)
    producer = context.Process(target=produce, args=(channel, keys))
    producer.start()
    for _ in keys:
        yield channel.get()
    producer.join()


def joblib_pool(keys, _method):
    from joblib import Parallel, delayed

    # It runs ahead of its reader without bound, so it gets a few tasks at a time.
    with Parallel(WORKERS) as workers:
        for start in range(0, len(keys), AHEAD):
            tasks = (delayed(answer)(key, batch(key)) for key in keys[start : start + AHEAD])
            yield from workers(tasks)


# With the batches in an epoch, which are more where workers are slow to start.
PIPELINES = {
    "torch-fork": (torch_loader, 40),
    "torch-spawn": (torch_loader, 600),
    "grain-spawn": (grain_loader, 400),
    "pool-fork": (pool, 40),
    "pool-spawn": (pool, 100),
    "executor-fork": (executor, 40),
    "executor-spawn": (executor, 100),
    "queue-fork": (queue, 40),
    "queue-spawn": (queue, 100),
    "joblib-spawn": (joblib_pool, 40),
}


def is_told_to_end(seconds):
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def main(name, seed):
    (pipeline, length), dice = PIPELINES[name], random.Random(seed)
    kept = collections.deque(maxlen=KEPT)
    while not is_told_to_end(0):
        bands = dice.choices(BANDS, k=length)
        keys = [band * cargo.KEYS_PER_BAND + dice.randrange(cargo.KEYS_PER_BAND) for band in bands]
        for key, array in zip(keys, pipeline(keys, name.partition("-")[2]), strict=True):
            kept.append((array.view(np.uint64), key))
            for held in kept:
                cargo.check_whole(*held, f"a batch of {name}")
            os.write(1, f"{name} {is_in_store(array.ctypes.data):d}\n".encode())
            is_told_to_end(STEP_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
