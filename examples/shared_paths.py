"""Millions of file paths, held once for all of a loader's workers.

    ebbtide run -- python examples/shared_paths.py torch
    ebbtide run -- python examples/shared_paths.py grain

A Python list of them would be copied into each worker, bit by bit, as it is read.
"""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import ebbtide

WORKERS = 4
BATCH_SIZE = 2000


def list_paths(count: int) -> ebbtide.SharedList[str]:
    return ebbtide.SharedList(
        f"/data/train/class_{number % 1000:04}/image_{number:09}.jpeg" for number in range(count)
    )


def load(paths: list[str]) -> int:
    """Stands in for reading the files."""
    return sum(map(len, paths))


def torch_batches(
    paths: ebbtide.SharedList[str], load: Callable[[list[str]], object] = load
) -> Iterable[Any]:
    import torch

    return torch.utils.data.DataLoader(paths, BATCH_SIZE, num_workers=WORKERS, collate_fn=load)


def grain_batches(
    paths: ebbtide.SharedList[str], load: Callable[[list[str]], object] = load
) -> Iterable[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(paths).batch(BATCH_SIZE, batch_fn=load)
    in_order = batches.to_iter_dataset(grain.ReadOptions(0, 0))
    return in_order.mp_prefetch(grain.MultiprocessingOptions(num_workers=WORKERS))


LOADERS = {"torch": torch_batches, "grain": grain_batches}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=LOADERS)
    paths = list_paths(2_000_000)
    characters = sum(LOADERS[parser.parse_args().framework](paths))
    print(f"{WORKERS} workers read {len(paths):,} paths of {characters:,} characters")
