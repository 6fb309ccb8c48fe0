"""A hit equals what the source gives, for the types that people load, and passes the check."""

import io
import pickle

import ml_dtypes
import numpy as np
import pyarrow as pa
import torch
from observe import describe
from PIL import Image
from torchvision import tv_tensors

import ebbtide

# MONAI and PyTorch Geometric cannot be imported without these, which torch 2.16 has dropped.
for name in ("interface", "script"):
    vars(torch.jit).setdefault(name, lambda code: code)
from monai.data import MetaTensor  # noqa: E402
from torch_geometric.data import Data  # noqa: E402


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def picture(mode):
    made = Image.linear_gradient("L").convert(mode)
    made.info["dpi"] = 72, 72
    return made


def opened(kind):
    picture("RGB").save(file := io.BytesIO(), kind)
    return Image.open(file)


def aliases():
    whole = torch.from_numpy(numbers(900, 900))
    return [whole, whole[3:, 5].unsqueeze(0), whole.T]


def look_at(value):
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.getpalette(), value.tobytes()
    if isinstance(value, MetaTensor):
        return describe([value.as_tensor(), value.affine])
    if isinstance(value, Data):
        return describe(value.to_dict())
    if isinstance(value, tv_tensors.BoundingBoxes):
        return value.canvas_size, value.tolist()
    if isinstance(value, pa.Table):
        return value.to_pydict()
    return describe(value)


MAKERS = [
    lambda: [numbers(300, 200), numbers(300, 200).T, numbers(0, 3), numbers(), np.float16(2)],
    lambda: [numbers(9).astype(kind) for kind in (">f8", "U4", "M8[s]", ml_dtypes.bfloat16)],
    lambda: np.ma.masked_less(numbers(200, 200), 9),
    lambda: {"image": torch.ones(3, 9, dtype=torch.bfloat16), "label": 3, "path": "é", "raw": b"x"},
    lambda: torch.eye(40).to_sparse(),
    lambda: torch.tensor([float("nan")], requires_grad=True),
    lambda: MetaTensor(numbers(1, 90, 90, 90), affine=2 * torch.eye(4)),
    lambda: Data(x=torch.ones(5, 3), edge_index=torch.tensor([[0, 1], [1, 2]])),
    lambda: tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(9, 9)),
    lambda: pa.table({"n": range(20_000), "text": ["a", None] * 10_000}),
    lambda: Image.new("RGB", (0, 4)),
    aliases,
    *(
        lambda mode=mode: picture(mode)
        for mode in ("1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "F")
    ),
    *(lambda kind=kind: opened(kind) for kind in ("JPEG", "PNG")),
]

for number, make in enumerate(MAKERS):
    expected = pickle.dumps(look_at(make()))
    for load in (ebbtide.cached(make), ebbtide.cached(make, transform=lambda value: value)):
        for _ in range(3):
            assert look_at(load()) == pickle.loads(expected), number
        assert load.cache_info()[:3] == (2, 1, 1), number
print(len(MAKERS))
