"""A worker sends one batch again and again, and the trainer writes to each that it gets."""

import loading  # noqa: F401  Sets up the stand-in driver.
import torch
from torch.utils.data import DataLoader, default_collate

cache = []


def collate_once(samples):
    if not cache:
        cache.append(default_collate(samples))
    return cache[0]


samples, seen = [torch.ones(1 << 18)] * 6, []
for batch in DataLoader(samples, num_workers=1, collate_fn=collate_once, pin_memory=True):
    seen.append(int(batch.max()))
    batch += 1
print(seen)
