"""A loader, and the stand-in driver that sees what it pins."""

import stand_in
import torch


def collate(samples):
    tokens = torch.stack(samples)
    return {"inputs": tokens, "labels": tokens, "next": tokens[:, 1:], "size": torch.tensor(4)}


def load(**options):
    samples = [torch.full((1 << 15,), n) for n in range(160)]
    loader = torch.utils.data.DataLoader(samples, 4, collate_fn=collate, **options)
    for number, batch in enumerate(loader):
        assert batch["inputs"][:, -1].tolist() == list(range(4 * number, 4 * number + 4))
        yield batch


def pinned(batch):
    return [key for key, tensor in batch.items() if gpu.pages_at(tensor.data_ptr())]


gpu = stand_in.Gpu()
stand_in.show_to_torch(torch)
