"""The package is whole, and carries batches that are larger than a container's /dev/shm."""

import importlib.resources
import sys

import ebbtide
import torch

assert ebbtide.__file__.startswith(sys.prefix)
assert {"py.typed", "_native.pyi"} <= {f.name for f in importlib.resources.files(ebbtide).iterdir()}

samples = [torch.tensor([float(index)]).expand(10 << 20) for index in range(8)]
batches = torch.utils.data.DataLoader(samples, 2, num_workers=1, timeout=60)
assert [batch[:, -1].tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5], [6, 7]]
assert ebbtide.connect().stats()["peak_bytes"] >= 80 << 20
print("right")
