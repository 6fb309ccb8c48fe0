import torch

torch.save({"bias": torch.ones(8)}, "model.pt")
