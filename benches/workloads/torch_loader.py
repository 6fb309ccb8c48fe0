"""PyTorch DataLoader over a seeded dataset; prints a checksum and batches/s."""

import argparse

import torch

import common


def pad(clips):
    tensors = [torch.from_numpy(clip) for clip in clips]
    return {
        "audio": torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True),
        "length": torch.tensor([len(clip) for clip in clips]),
    }


def as_list(samples):
    return [{key: torch.from_numpy(value) for key, value in s.items()} for s in samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=common.WORKLOADS)
    parser.add_argument("--batches", type=int, help="at least 25")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--start", choices=["fork", "spawn", "forkserver"])
    args = parser.parse_args()

    torch.set_num_threads(1)
    dataset, batch_size = common.build(args.workload, args.batches)
    collate = {"varlen": pad, "ragged": as_list}.get(args.workload)
    loader = common.loader(
        dataset, batch_size, collate, args.workers, multiprocessing_context=args.start
    )
    common.measure(f"torch {args.workload}", loader, len(dataset) // batch_size)


if __name__ == "__main__":
    main()
