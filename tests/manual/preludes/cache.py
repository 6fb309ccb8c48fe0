from pathlib import Path

from PIL import Image
from torchvision.datasets import ImageFolder  # noqa: F401

root = Path("photos")
(root / "cats").mkdir(parents=True, exist_ok=True)
Image.new("RGB", (8, 8)).save(root / "cats/1.jpg")
load_small, augment = Image.open, repr


def Scans(root):
    return [*root.iterdir()]
