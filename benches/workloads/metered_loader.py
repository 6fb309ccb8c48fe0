"""Under `ebbtide run`, times short passes of loaders with their meters and without, in turns."""

import json
import statistics
import sys
import time

import torch
from torch.utils.data import DataLoader

from ebbtide._measure import workers

SECONDS_EACH = 8
IMAGE = torch.zeros(3, 224, 224, dtype=torch.uint8)


class Images:
    def __len__(self):
        return 32 * 8

    def __getitem__(self, index):
        return IMAGE.flip(2), index


class Tokens:
    def __len__(self):
        return 32 * 100

    def __getitem__(self, index):
        return torch.arange(index, index + 512)


def seconds_per_batch(loader):
    began = time.perf_counter()
    for _ in loader:
        pass
    return (time.perf_counter() - began) / len(loader)


def cost(dataset, worker_count):
    options = {"num_workers": worker_count, "persistent_workers": worker_count > 0}
    metered, bare = (DataLoader(dataset, 32, **options) for _ in range(2))
    is_inside, enter = workers.is_inside, workers.enter
    pairs, until = [], time.monotonic() + SECONDS_EACH
    while time.monotonic() < until:
        times = {}
        for loader in (metered, bare)[:: 1 if len(pairs) % 2 else -1]:
            if loader is bare:
                workers.is_inside, workers.enter = lambda: True, lambda _: None
            times[loader] = seconds_per_batch(loader)
            workers.is_inside, workers.enter = is_inside, enter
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
