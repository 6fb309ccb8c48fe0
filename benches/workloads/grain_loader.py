"""Grain over a seeded dataset; prints a checksum and batches/s."""

import argparse

import grain
import numpy as np
from absl import flags

import common


def pad(clips):
    audio = np.zeros((len(clips), max(map(len, clips)), 80), np.float32)
    for row, clip in zip(audio, clips, strict=True):
        row[: len(clip)] = clip
    return {"audio": audio, "length": np.array([len(clip) for clip in clips])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=common.WORKLOADS)
    parser.add_argument("--api", choices=["dataset", "loader"], default="dataset")
    parser.add_argument("--batches", type=int, help="at least 25, and even")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=0, help="Grain's own default is 16")
    args = parser.parse_args()
    flags.FLAGS.mark_as_parsed()

    source, batch_size = common.build(args.workload, args.batches)
    batch_fn = {"varlen": pad, "ragged": list}.get(args.workload)
    read = grain.ReadOptions(args.threads, 500 if args.threads else 0)
    if args.api == "dataset":
        batches = (
            grain.MapDataset.source(source)
            .to_iter_dataset(read)
            .batch(batch_size, batch_fn=batch_fn)
            .mp_prefetch(grain.MultiprocessingOptions(num_workers=args.workers))
        )
    else:
        batches = grain.DataLoader(
            data_source=source,
            sampler=grain.samplers.IndexSampler(
                len(source), grain.sharding.NoSharding(), num_epochs=1
            ),
            operations=[grain.transforms.Batch(batch_size, batch_fn=batch_fn)],
            worker_count=args.workers,
            read_options=read,
        )
    common.measure(f"grain-{args.api} {args.workload}", batches, len(source) // batch_size)


if __name__ == "__main__":
    main()
