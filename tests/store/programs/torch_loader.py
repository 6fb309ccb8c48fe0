"""Two epochs of four workers, and then a child that writes a shared model."""

import os

import torch
from torch.utils.data import DataLoader

torch.set_num_threads(1)
samples = torch.arange(96.0).reshape(-1, 1).expand(-1, 1 << 20)
loader, serial = DataLoader(samples, 8, num_workers=4), DataLoader(samples, 8)
for _epoch in range(2):
    print(sum(torch.equal(a, b) for a, b in zip(loader, serial, strict=True)))

vars(os).pop("memfd_create", None)  # As in conda's Python.
weights = torch.zeros(32 << 20).share_memory_()
child = torch.multiprocessing.get_context("fork").Process(target=weights.add_, args=(1,))
child.start()
child.join()
print(weights.min().item())
