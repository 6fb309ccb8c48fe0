"""A dataset that holds a 128 MiB tensor, with workers that are not forked from it.

    ebbtide run -- python examples/large_dataset.py

Stock torch moves the tensor to /dev/shm, where a container has no room for it.
"""

import torch

if __name__ == "__main__":
    features = torch.arange(1024.0).unsqueeze(1).repeat(1, 32 * 1024)
    dataset = torch.utils.data.TensorDataset(features)
    loader = torch.utils.data.DataLoader(
        dataset, 256, num_workers=2, multiprocessing_context="forkserver"
    )
    print(*(batch[:, 0].mean().item() for (batch,) in loader))
