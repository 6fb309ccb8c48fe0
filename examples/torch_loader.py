"""A torch loader on the store, with nothing patched: import another `DataLoader`."""

import torch
from torch.utils.data import TensorDataset

from ebbtide.torch import DataLoader


def main() -> None:
    images = torch.arange(256.0).reshape(-1, 1, 1, 1).expand(-1, 3, 224, 224)
    loader = DataLoader(TensorDataset(images), batch_size=64, num_workers=2)
    for (batch,) in loader:
        print(tuple(batch.shape), batch.mean().round(decimals=1).item())


if __name__ == "__main__":
    main()
