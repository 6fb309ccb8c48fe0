"""Under `ebbtide run`, times a loader with its meters and one without, in short turns."""

import itertools
import json
import statistics
import sys
import time
from unittest import mock

import torch
from torch.utils.data import DataLoader

from ebbtide._measure import workers

SECONDS_EACH = 3
IMAGE = torch.zeros(3, 224, 224, dtype=torch.uint8)


class Images:
    def __getitem__(self, index):
        return IMAGE.flip(2), index


class Tokens:
    def __getitem__(self, index):
        return torch.arange(index, index + 512)


def seconds_per_batch(batches, count):
    began = time.perf_counter()
    for _ in itertools.islice(batches, count):
        pass
    return (time.perf_counter() - began) / count


def cost(dataset, worker_count):
    """The time of a batch without meters, and what they add."""
    loader = DataLoader(dataset, 32, sampler=range(1 << 40), num_workers=worker_count)
    metered = iter(loader)
    with mock.patch.multiple(workers, is_inside=lambda: True, enter=lambda _: None):
        bare = iter(loader)
    pairs, until = [], time.monotonic() + SECONDS_EACH
    while time.monotonic() < until:
        order = (metered, bare)[:: 1 if len(pairs) % 2 else -1]
        times = {batches: seconds_per_batch(batches, 4 + 8 * worker_count) for batches in order}
        pairs.append((times[bare], times[metered] - times[bare]))
    return [statistics.median(column) for column in zip(*pairs, strict=True)]


torch.set_num_threads(1)
print("ready", flush=True)
began = time.monotonic()
cases = {
    f"{name}, {count} workers": cost(dataset, count)
    for name, dataset in [("32 images", Images()), ("32 rows of tokens", Tokens())]
    for count in (2, 0)
}
print(json.dumps([cases, time.monotonic() - began]), flush=True)
sys.stdin.read()
