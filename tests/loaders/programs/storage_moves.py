"""Puts a tensor while another thread moves its storage. Wrong bytes or a crash fail."""

import contextlib
import threading

import ebbtide
import torch

MIB = 1 << 20
MOVES = [
    lambda tensor: tensor.untyped_storage().resize_(65 * MIB),
    lambda tensor: tensor.view(-1).resize_(65 * MIB),
    lambda tensor: tensor.share_memory_(),
]

store = ebbtide.connect()
for move in MOVES:
    for delay in (0, 0.002, 0.01, 0.03):
        tensor = torch.full((64 * MIB,), 7, dtype=torch.uint8)
        other = threading.Timer(delay, move, [tensor])
        other.start()
        with contextlib.suppress(BufferError):
            assert store.get(store.put(tensor)).min() == 7
        other.join()

shared = torch.ones(100).share_memory_()
with contextlib.suppress(RuntimeError):
    shared.untyped_storage().resize_(4000)
print(shared.is_shared(), shared.untyped_storage().nbytes())
