"""What is pinned in place, and what is left to torch."""

import ebbtide
import stand_in
import torch
from loading import gpu, load, pinned

assert not any(map(pinned, load(num_workers=1)))
assert not any(map(pinned, load(pin_memory=True)))
assert not gpu.calls
for batch in load(num_workers=1, pin_memory=True):
    assert pinned(batch) == ["inputs"]
    batch["inputs"].fill_(-1)
    assert batch["labels"].min() >= 0 and batch["next"].min() >= 0

# Captures of CUDA graphs are left in peace.
from ebbtide.cuda import captures  # noqa: E402

assert torch.cuda.CUDAGraph.capture_begin.__wrapped__
Graph = type("Graph", (), {})
Graph.begin, Graph.end = captures._beginning(id), captures._ending(id)
(graph := Graph()).begin()
calls = gpu.calls.copy()
del batch
assert not any(map(pinned, load(num_workers=1, pin_memory=True)))
assert gpu.calls == calls
graph.end()

gpu.failing["cuMemHostRegister_v2"] = stand_in.OUT_OF_MEMORY
ebbtide.connect().trim()
assert len(list(load(num_workers=1, pin_memory=True))) == 40
assert not gpu.synchronize()
