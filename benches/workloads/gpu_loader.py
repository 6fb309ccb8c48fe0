"""A DataLoader with pin_memory=True feeds 37 MiB batches to a GPU; prints batches/s."""

import argparse
import time

import torch
from torch import nn


class Crops:
    """Costs next to nothing, so that the way to the device is what is timed."""

    def __init__(self, length):
        self.length = length
        self.pool = torch.randint(0, 256, (32, 3, 224, 224)).float()

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        return self.pool[i * 7 % 31], i % 10


def training_step(device):
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 128), (128, 256)]:
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01)

    def step(images, labels):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--batches", type=int, default=600, help="timed, after a warm-up")
    parser.add_argument("--train", action="store_true", help="also train a small network")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    step = training_step(args.device) if args.train else None
    checksum = torch.zeros((), dtype=torch.int64, device=args.device)
    warmup = 6 * args.workers
    # The last batches are all prefetched, and are left out too.
    dataset = Crops(64 * (warmup + args.batches + 2 * args.workers))
    loader = torch.utils.data.DataLoader(dataset, 64, num_workers=args.workers, pin_memory=True)
    marks = []
    for number, batch in enumerate(loader, 1):
        images, labels = (part.to(args.device, non_blocking=True) for part in batch)
        checksum += images.view(torch.int32).sum() % 1_000_003 * number
        if step:
            step(images, labels)
        if number in (warmup, warmup + args.batches):
            checksum.item()  # Waits for the device.
            marks.append(time.perf_counter())
    print(f"checksum={checksum.item():x} batches/s={args.batches / (marks[1] - marks[0]):.1f}")


if __name__ == "__main__":
    main()
