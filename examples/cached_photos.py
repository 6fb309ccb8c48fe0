"""Decodes and resizes a folder of your own images once, and augments them afresh in each epoch.

Usage: ebbtide run -- python cached_photos.py FOLDER    (needs torch, Pillow and tqdm)
"""

import argparse
import sys
from pathlib import Path

import torch
from image_folder import decode, find_images, positive
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from tqdm import tqdm

import ebbtide

SIDE, CROP = 256, 224


def load(path: Path) -> torch.Tensor:
    """The same each time, and as `uint8` a quarter of the size that floats would have."""
    return torch.tensor(decode(path, SIDE)).permute(2, 0, 1)


def augment(picture: torch.Tensor) -> torch.Tensor:
    top, left = torch.randint(SIDE - CROP + 1, (2,)).tolist()
    crop = picture[:, top : top + CROP, left : left + CROP]
    return (crop.flip(2) if torch.rand(()) < 0.5 else crop) / 255


class Photos:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.load = ebbtide.cached(load, transform=augment)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor | str:
        """A picture, or what is wrong with its file."""
        try:
            return self.load(self.paths[index])
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            return f"skipped {str(self.paths[index])!r}: {error}"


def collate(samples: list[torch.Tensor | str]) -> tuple[torch.Tensor, list[str]]:
    pictures = [sample for sample in samples if not isinstance(sample, str)]
    batch = default_collate(pictures) if pictures else torch.empty(0, 3, CROP, CROP)
    return batch, [sample for sample in samples if isinstance(sample, str)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--workers", type=positive, default=2)
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{str(options.folder)!r} is not a folder")
    if not (paths := find_images(options.folder)):
        parser.error(f"{str(options.folder)!r} has no image files")

    photos, skipped = Photos(paths), set()
    loader = DataLoader(photos, 32, shuffle=True, num_workers=options.workers, collate_fn=collate)
    for epoch in range(1, options.epochs + 1):
        with tqdm(desc=f"epoch {epoch}", total=len(photos), unit=" images") as progress:
            for batch, problems in loader:
                for problem in set(problems) - skipped:
                    progress.write(problem, sys.stderr)
                skipped.update(problems)
                progress.update(len(batch) + len(problems))
    info = photos.load.cache_info()
    print(f"{info.entries} images cached in {info.bytes / 2**20:.0f} MiB, {info.hits} hits")
    return 1 if skipped else 0


if __name__ == "__main__":
    sys.exit(main())
