"""The usual recipes, each with a cache and without. Prints each cache's hits and misses."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import ebbtide

COUNT = 12


@ebbtide.cached
def read_decorated(index):
    return np.full((64, 64), index, np.float32)


class Scans:
    def __init__(self, read=None):
        self.read = read

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return (self.read or read_decorated.__wrapped__)(index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def jitter(scan):
    scan += np.float32(torch.rand(()))
    return scan


class Jittered(Scans):
    def __getitem__(self, index):
        return jitter(super().__getitem__(index))


def two_epochs(dataset, method):
    torch.manual_seed(0)
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=1, multiprocessing_context=method)
    return [batch for _ in range(2) for batch in loader]


def torch_loader(method):
    scans = ebbtide.cached(Scans(read_decorated), transform=jitter, verify=False)
    torch.testing.assert_close(
        two_epochs(scans, method), two_epochs(Jittered(), "fork"), rtol=0, atol=0
    )
    assert read_decorated.cache_info().entries == COUNT
    read_decorated.cache_clear()
    return scans


def image_folder(root):
    from torchvision.datasets import ImageFolder
    from torchvision.datasets.folder import default_loader
    from torchvision.transforms import v2

    (root / "class").mkdir()
    for n in range(COUNT):
        Image.effect_noise((300, 200), 10 + n).save(root / f"class/{n}.jpg")
    augment = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(64)])
    ours = ImageFolder(root, augment, loader=ebbtide.cached(default_loader))
    batches = [two_epochs(photos, "fork") for photos in (ours, ImageFolder(root, augment))]
    torch.testing.assert_close(*batches, rtol=0, atol=0)
    try:
        two_epochs(ebbtide.cached(ImageFolder(root, augment)), "fork")
    except ebbtide.InvalidInput as error:
        assert "ImageFolder gave a different sample[0] when" in str(error)
        return ours.loader


def grain_loader():
    import grain

    scans = ebbtide.cached(Scans(), transform=np.negative)
    batches = grain.MapDataset.source(scans).batch(4).to_iter_dataset()
    batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=1))
    for epoch in (batches, grain.MapDataset.source(scans).batch(4)):
        assert [*np.concatenate([*epoch])[:, 0, 0]] == [*range(0, -COUNT, -1)]
    return scans


if __name__ == "__main__":
    recipes = {
        method: functools.partial(torch_loader, method)
        for method in ("fork", "spawn", "forkserver")
    }
    recipes |= {"photos": lambda: image_folder(Path(sys.argv[1])), "grain": grain_loader}
    print(json.dumps({name: recipes[name]().cache_info()[:2] for name in sys.argv[2:]}))
