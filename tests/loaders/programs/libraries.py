"""Batches of real libraries' own types, by their usual recipes, with no word of ebbtide."""

import functools
import multiprocessing

import dask
import numpy as np
import pandas as pd
import polars as pl
import torch
from frames import polars_frame
from observe import SCENARIOS, describe, is_in_store, loader_class, main, note_in_store, scenario
from PIL import Image
from torchvision import tv_tensors

# MONAI and PyTorch Geometric cannot be imported without these, which torch 2.16 has dropped.
for name in ("interface", "script"):
    vars(torch.jit).setdefault(name, lambda code: code)
from monai.data import MetaTensor, list_data_collate  # noqa: E402
from torch_geometric.data import Data  # noqa: E402
from torch_geometric.loader.dataloader import Collater  # noqa: E402

DataLoader = loader_class()


def numbers(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def detection(n):
    boxes = tv_tensors.BoundingBoxes([[n, 5, 90, 99]], format="XYXY", canvas_size=(200, 100 + n))
    mask = tv_tensors.Mask(numbers(n, 400, 200 + n) > 0.5)
    return tv_tensors.Image(numbers(n, 3, 200, 100 + n)), {"boxes": boxes, "masks": mask}


def look_at_detection(batch):
    return describe(batch), [(t["boxes"].canvas_size, t["boxes"].format.name) for _, t in batch]


def volume(n):
    meta = {"filename_or_obj": f"{n}.nii"}
    return {"image": MetaTensor(numbers(n, 1, 32, 32, 32), torch.eye(4) * (n + 1), meta)}


def look_at_volumes(batch):
    image = batch["image"]
    seen = describe([image.as_tensor(), image.affine])
    return seen, type(image).__name__, image.is_batch, image.meta["filename_or_obj"]


def graph(n):
    edges = (numbers(n, 2, 5000) * 300).long()
    return Data(x=numbers(n, 300 + n, 64), edge_index=edges, y=torch.tensor([n]))


def look_at_graphs(batch):
    return type(batch).__name__, describe([batch.to_dict(), batch[1].to_dict()])


RECIPES = {
    "images": (lambda n: tv_tensors.Image(numbers(n, 3, 99, 99)), None, describe),
    "detection": (detection, list, look_at_detection),
    "monai": (volume, list_data_collate, look_at_volumes),
    "geometric": (graph, Collater([]), look_at_graphs),
}


def load(strategy, make, collate, look_at):
    torch.multiprocessing.set_sharing_strategy(strategy)
    loader = DataLoader([make(n) for n in range(12)], 4, num_workers=1, collate_fn=collate)
    return [look_at(batch) for batch in loader]


for strategy in ("file_descriptor", "file_system"):
    for name, recipe in RECIPES.items():
        SCENARIOS[f"{name}_{strategy}"] = functools.partial(load, strategy, *recipe)


def picture(mode):
    pixels = (numbers(0, 300, 200, 3) * 255).byte().numpy()
    image = Image.fromarray(pixels).convert(mode)
    image.info["dpi"] = (72, 72)
    return image


@scenario
def pictures():
    def look_at(image):
        image.putpixel((0, 0), image.getpixel((1, 1)))
        facts = type(image).__name__, image.mode, image.info, image.getpalette(), image.readonly
        return repr(facts), describe(np.frombuffer(image.tobytes(), np.uint8))

    modes = ["RGB", "RGBA", "L", "P", "1", "F", "I;16", "CMYK", "LA"]
    loader = DataLoader([picture(mode) for mode in modes], 3, num_workers=1, collate_fn=list)
    return [look_at(image) for batch in loader for image in batch]


def pandas_frame():
    text = pd.array([f"row {n}" for n in range(50_000)], "string[pyarrow]")
    return pd.DataFrame({"x": np.arange(5e4), "text": text})


@scenario
def pandas():
    with multiprocessing.Pool(1) as pool:
        frame = pool.apply(pandas_frame)
    text = frame["text"].array._pa_array.chunk(0).buffers()[2].address
    note_in_store(is_in_store(text) and is_in_store(frame["x"].to_numpy().ctypes.data))
    is_equal = frame.equals(pandas_frame())
    frame.loc[3, "x"] = -1
    return is_equal, str(frame.dtypes), float(frame["x"].sum())


@scenario
def polars():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        frame = pool.apply(polars_frame)
    note_in_store(is_in_store(frame["sorted"].to_numpy().ctypes.data))
    order = [column.flags["SORTED_ASC"] for column in frame]
    facts = frame.equals(polars_frame()), str(frame.schema), order, frame.n_chunks("all")
    frame[3, "sorted"] = -1
    return facts, frame.select(pl.col("sorted").sum()).item()


@scenario
def dask_processes():
    with dask.config.set({"multiprocessing.context": "fork"}):
        tasks = [dask.delayed(np.full)(500_000, n) for n in range(3)]
        return describe(dask.compute(*tasks, scheduler="processes", num_workers=1))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
