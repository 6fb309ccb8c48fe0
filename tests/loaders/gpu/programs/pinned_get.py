"""A pinned `get` on a real GPU, dropped while a graph is captured."""

import time
import warnings
import ebbtide
import numpy
import torch

warnings.filterwarnings("ignore", "The given NumPy array is not writable")
total = torch.zeros((), device="cuda")
store = ebbtide.connect()
ref = store.put([numpy.ones(1 << 20, "f4"), torch.ones(1 << 20)])
array, tensor = store.get(ref, pinned=True)
for part in [torch.from_numpy(array), tensor]:
    assert part.is_pinned()
    total += part.to("cuda", non_blocking=True).sum()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    del array, tensor, part
    time.sleep(0.2)
    total += 1
graph.replay()
assert total.item() == (2 << 20) + 1
