"""Validates between epochs from one long iterator, and prints the share that it waited for it."""

import time

from torch.utils.data import DataLoader


class Validation:
    def __getitem__(self, index):
        time.sleep(0.02)
        return index


validation, waited, stepped = iter(DataLoader(Validation(), sampler=range(99))), 0, 0
for _ in range(3):
    for _ in DataLoader(range(20)):
        time.sleep(0.02)
    for _ in range(10):
        began = time.monotonic()
        next(validation)
        waited += (got := time.monotonic()) - began
        time.sleep(0.005)
        stepped += time.monotonic() - got
print(waited / (waited + stepped))
