"""Trains a small network on a folder of JPEGs, by torchvision's usual recipe.

Prints each step's time and loss as a line of JSON. `--write` makes the photos instead.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.transforms import v2

PHOTOS, CLASSES, EPOCHS, BATCH_SIZE = 512, 8, 5, 32
AUGMENT = v2.Compose(
    [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.5] * 3, [0.25] * 3),
    ]
)


def write_photos(root: Path) -> None:
    """Blurred shapes with grain. Each class has a tint, for the network to find."""
    random = np.random.default_rng(0)
    grain = random.integers(0, 40, (768, 1024, 3), np.uint8)
    for index in range(PHOTOS):
        label = index % CLASSES
        tint = np.array([label & 1, label >> 1 & 1, label >> 2], np.uint8) * 30
        shapes = Image.fromarray(random.integers(0, 185, (12, 16, 3), np.uint8) + tint)
        pixels = np.asarray(shapes.resize((1024, 768), Image.BILINEAR)) + grain
        (root / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / f"{label}/{index}.jpg", quality=90)


def load_small(path: str) -> torch.Tensor:
    return v2.functional.resize(v2.functional.pil_to_tensor(default_loader(path)), [256])


def network() -> nn.Module:
    layers = []
    for inputs, outputs, stride in [(3, 16, 8), (16, 32, 2), (32, 64, 2)]:
        convolution = nn.Conv2d(inputs, outputs, max(stride, 3), stride)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def train(root: Path, is_cached: bool) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    load = load_small
    if is_cached:
        import ebbtide

        load = ebbtide.cached(load)
    photos = ImageFolder(root, AUGMENT, loader=load)
    batches = torch.utils.data.DataLoader(photos, BATCH_SIZE, shuffle=True, num_workers=2)
    model = network()
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(EPOCHS):
        for images, labels in batches:
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimiser.step()
            print(json.dumps([time.monotonic(), loss.item()]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--cached", action="store_true")
    options = parser.parse_args()
    write_photos(options.root) if options.write else train(options.root, options.cached)
