"""A training loop that its loader easily keeps up with; prints a checksum and batches/s."""

import torch
from torch.utils.data import DataLoader

import common

BATCHES = 100


def train(loader):
    layers = [torch.nn.Embedding(50_000, 32), torch.nn.Linear(32, 512), torch.nn.Linear(512, 512)]
    model = torch.nn.Sequential(*layers)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in loader:
        optimiser.zero_grad()
        loss = model(batch["f00"]).square().mean()
        loss.backward()
        optimiser.step()
        yield loss.detach()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset, batch_size = common.build("tokens3", BATCHES)
    common.measure("training loop", train(DataLoader(dataset, batch_size, num_workers=2)), BATCHES)


if __name__ == "__main__":
    main()
