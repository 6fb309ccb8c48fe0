"""Queues sparse tensors, parameters and gradients from a child that then exits."""

import ebbtide
import os
import torch


def tensors():
    dense = torch.arange(6.0).reshape(2, 3)
    return [dense.to_sparse(), dense.clone().requires_grad_(), torch.nn.Parameter(dense)]


queue = ebbtide.Queue()
if not os.fork():
    queue.put(sent := tensors())
    os._exit(sent[1].is_shared())
assert os.wait()[1] == 0
for got, wanted in zip(queue.get(), tensors(), strict=True):
    for feature in (type, lambda t: (t.layout, t.requires_grad, t.to_dense().tolist())):
        assert feature(got) == feature(wanted)
print("same")
