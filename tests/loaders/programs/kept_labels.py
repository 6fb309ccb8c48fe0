"""Keeps each batch's label. Prints its descriptors and the store's size, early and late."""

import json
import os
import resource
import ebbtide
import support
import torch

torch.set_num_threads(1)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
samples = torch.utils.data.TensorDataset(
    torch.zeros(1, 20_000).expand(20_000, -1), torch.arange(20_000)
)
keeper, labels, figures = ebbtide.connect().stats()["keeper_pid"], [], []
for _images, label in torch.utils.data.DataLoader(samples, num_workers=2):
    labels.append(label)
    if len(labels) in (100, 19_900):
        figures.append((len(os.listdir("/proc/self/fd")), support.kernel_bytes(keeper)))
assert torch.equal(torch.cat(labels), torch.arange(20_000))
print(json.dumps(figures))
