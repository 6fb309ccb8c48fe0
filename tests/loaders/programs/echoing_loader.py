"""A loader that sends one batch again and again, and then with a reducer of its own."""

from multiprocessing.reduction import ForkingPickler
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate


class Echoing(IterableDataset):
    def __iter__(self):
        first = default_collate([torch.full([1 << 15], 7.0)] * 2)
        for number in range(4):
            yield first
            yield default_collate([torch.full([1 << 15], float(number))] * 2)


def load():
    return DataLoader(Echoing(), None, num_workers=1, multiprocessing_context="fork")


print(*(int(batch.mean()) for batch in load()))
ForkingPickler.register(torch.Tensor, lambda tensor: (int, (tensor.max().item(),)))
print(*load())
