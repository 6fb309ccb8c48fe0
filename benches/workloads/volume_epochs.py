"""Random patches of compressed 128-cubed scans, through one cache or another.

Prints a checksum, and batches/s from the second epoch on.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import common

SIDE, PATCH = 128, 96


def write_scans(root, count):
    random = np.random.default_rng(0)
    body = random.integers(0, 1000, (8, 8, 8), np.int16).repeat(16, 0).repeat(16, 1).repeat(16, 2)
    np.savez_compressed(root / "0.npz", body + random.integers(0, 30, body.shape, np.int16))
    for i in range(1, count):
        (root / f"{i}.npz").hardlink_to(root / "0.npz")


def load(path):
    scan = np.load(path)["arr_0"] + int(path.stem)
    return torch.from_numpy(scan).float().div_(1000)[None]


def augment(scan):
    x, y, z = torch.randint(SIDE - PATCH, (3,)).tolist()
    patch = scan[:, x : x + PATCH, y : y + PATCH, z : z + PATCH]
    return patch.flip(int(torch.randint(1, 4, ()))) * (0.9 + 0.2 * torch.rand(()))


class Scans:
    def __init__(self, paths, load=load):
        self.paths, self.load = paths, load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index])


def with_ebbtide(paths):
    import ebbtide

    return ebbtide.cached(Scans(paths), transform=augment)


def with_monai(paths):
    # MONAI cannot be imported without these, which torch 2.16 has dropped.
    for name in ("interface", "script"):
        vars(torch.jit).setdefault(name, lambda code: code)
    from monai.data import CacheDataset
    from monai.transforms import RandomizableTrait, Transform

    class Load(Transform):
        __call__ = staticmethod(load)

    class Augment(Transform, RandomizableTrait):
        __call__ = staticmethod(augment)

    return CacheDataset(paths, [Load(), Augment()], progress=False)


def with_stocaching(paths):
    from stocaching import SharedCache

    cache = SharedCache(32, len(paths), (1, SIDE, SIDE, SIDE), torch.float32)

    def fetch(index):
        scan = cache.get_slot(index)
        if scan is None:
            cache.set_slot(index, scan := load(paths[index]))
        return augment(scan)

    return Scans(range(len(paths)), fetch)


CACHES = {"ebbtide": with_ebbtide, "monai": with_monai, "stocaching": with_stocaching}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", choices=CACHES)
    parser.add_argument("--scans", type=int, default=96)
    parser.add_argument("--epochs", type=int, default=7)
    args = parser.parse_args()

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_scans(Path(folder), args.scans)
        scans = CACHES[args.cache]([Path(folder, f"{i}.npz") for i in range(args.scans)])
        torch.manual_seed(0)
        # As MONAI's tutorials advise, since its epochs are short.
        batches = torch.utils.data.DataLoader(
            scans, 2, shuffle=True, num_workers=2, persistent_workers=True
        )
        crc, seconds = 0, []
        for _ in range(args.epochs):
            start = time.perf_counter()
            for patches in batches:
                crc = common.checksum([patches.numpy()], crc)
            seconds.append(time.perf_counter() - start)
    print(f"volumes checksum={crc:08x} batches/s={len(batches) / np.mean(seconds[1:]):.1f}")


if __name__ == "__main__":
    main()
