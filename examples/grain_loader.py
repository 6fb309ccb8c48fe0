"""A Grain pipeline on the store, with nothing patched: put in the workers, get afterwards."""

import functools

import grain
import numpy as np
from absl import app

import ebbtide


def image(number: int) -> np.ndarray:
    return np.full((3, 224, 224), number, np.float32)


def main(_: list[str]) -> None:
    batches = (
        grain.MapDataset.range(256)
        .map(image)
        .batch(64)
        .map(ebbtide.put)
        .to_iter_dataset(grain.ReadOptions(num_threads=0))
        .mp_prefetch(grain.MultiprocessingOptions(num_workers=2))
        .map(functools.partial(ebbtide.get, writable=True))
    )
    for batch in batches:
        print(batch.shape, round(batch.mean(dtype=float), 1))


if __name__ == "__main__":
    app.run(main)
