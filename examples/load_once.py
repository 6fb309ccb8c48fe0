"""Every rank asks for one large array. One of them makes it, and all share that copy.

ebbtide run -- torchrun --nproc-per-node=4 --master-addr=127.0.0.1 examples/load_once.py
"""

import os

import numpy as np

import ebbtide

RANK = os.environ.get("RANK", "0")


def make_embeddings() -> np.ndarray:
    print(f"rank {RANK} makes the embeddings\n", end="", flush=True)
    return np.ones((1 << 17, 1024), np.float32)


def main() -> np.ndarray:
    embeddings = ebbtide.connect().get_or_put("embeddings", make_embeddings)
    print(f"rank {RANK} has {np.count_nonzero(embeddings):,} numbers\n", end="", flush=True)
    return embeddings


if __name__ == "__main__":
    main()
