"""Loads a folder of your own images in worker processes, which decode straight into the store.

Usage: python image_folder.py FOLDER    (needs Pillow)
"""

import argparse
import functools
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import ebbtide


def find_images(folder: Path) -> list[Path]:
    """Leaves out hidden files, such as the `._name.jpg` companions that macOS writes."""
    suffixes = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def decode(path: Path, size: int) -> np.ndarray:
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # Converting would clip 16-bit values to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size)))


def load_batch(paths: list[Path], size: int) -> tuple[ebbtide.Ref, int, list[str]]:
    """A batch, how many of its rows are filled, and what went wrong with the other files."""
    draft = ebbtide.connect().create((len(paths), size, size, 3), "uint8")
    filled, problems = 0, []
    for path in paths:
        try:
            draft.array[filled] = decode(path, size)
            filled += 1
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            problems.append(f"skipped {str(path)!r}: {error}")
    return draft.seal(), filled, problems


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=positive, default=224, help="side of each square crop")
    parser.add_argument("--batch-size", type=positive, default=32)
    parser.add_argument("--workers", type=positive, default=2)
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{str(options.folder)!r} is not a folder")
    paths, step = find_images(options.folder), options.batch_size
    if not paths:
        parser.error(f"{str(options.folder)!r} has no image files")

    started, count, total = time.perf_counter(), 0, np.zeros(3)
    batches = [paths[first : first + step] for first in range(0, len(paths), step)]
    load = functools.partial(load_batch, size=options.size)
    with multiprocessing.Pool(options.workers) as pool:
        for ref, filled, problems in pool.imap(load, batches):
            images = ebbtide.get(ref)[:filled]
            count += filled
            total += images.sum(axis=(0, 1, 2))
            for problem in problems:
                print(problem, file=sys.stderr)
    if count:
        mean = " ".join(f"{channel:.0f}" for channel in total / (count * options.size**2))
        print(f"{count} images, mean RGB {mean}")
        print(f"{count / (time.perf_counter() - started):.0f} images/s", file=sys.stderr)
    return 0 if count == len(paths) else 1


if __name__ == "__main__":
    sys.exit(main())
