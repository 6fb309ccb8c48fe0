"""Batches of the types that people really send, with no word of ebbtide."""

import functools
import multiprocessing

import ml_dtypes
import multiprocess
import numpy as np
import pyarrow as pa
import torch
from observe import SCENARIOS, describe, is_in_store, main, note_in_store
from torch.utils.data import DataLoader


class Labelled(torch.Tensor):
    """Stands for the subclasses of libraries that we have never heard of."""


def labelled(tensor, label):
    tensor = tensor.as_subclass(Labelled)
    tensor.label = label
    return tensor


def subclasses(_):
    whole = torch.arange(4e5).reshape(10, 200, 200)
    return [labelled(whole[3].T, "slice"), labelled(whole[3, 5:], "alias"), labelled(whole + 1, 2)]


def built_in_shared_memory(_):
    storage = torch.zeros(1)._typed_storage()._new_shared(50_000)
    padded = torch.zeros(1).new(storage)
    was_clean = not padded.any()
    torch.cat([torch.ones(25_000)] * 2, out=padded)
    return [padded, torch.tensor(was_clean)]


def sparse_and_nested(_):
    dense = torch.arange(1e5).reshape(500, 200)
    return [dense.to_sparse(), torch.nested.nested_tensor([dense, dense[:5]], layout=torch.jagged)]


def load(strategy, dataset=range(24), **options):
    torch.multiprocessing.set_sharing_strategy(strategy)
    return [look_at(batch) for batch in DataLoader(dataset, 2, num_workers=1, **options)]


def look_at(batch):
    for tensor in batch:
        values = tensor._values() if tensor.is_sparse else tensor
        note_in_store(is_in_store((values.values() if tensor.is_nested else values).data_ptr()))
    return describe(batch), [getattr(tensor, "label", None) for tensor in batch]


for strategy in ("file_descriptor", "file_system"):
    for collate in (subclasses, built_in_shared_memory, sparse_and_nested):
        name = f"{collate.__name__}_{strategy}"
        SCENARIOS[name] = functools.partial(load, strategy, collate_fn=collate)
    samples = [(labelled(torch.full((100, 100), float(n)), n),) for n in range(4)]
    SCENARIOS[f"collated_subclasses_{strategy}"] = functools.partial(load, strategy, samples)


class Measured(np.ndarray):
    unit = None


def make(_):
    measured = np.ones(20_000).view(Measured)
    measured.unit = "m"
    numbers = np.arange(1e5).reshape(500, 200)
    return {
        "masked": np.ma.masked_array(numbers, numbers % 3 == 0, fill_value=-1),
        "fortran masked": np.ma.masked_array(numbers.T),
        "records": np.zeros(20_000, "f4,i4").view(np.recarray),
        "measured": measured,
        "floats of 8 bits": np.ones(20_000, ml_dtypes.float8_e5m2),
        "table": pa.table({"x": numbers.ravel(), "text": [str(n) for n in range(100_000)]}),
        "bytes": [b"%8d" % n * 20_000 for n in range(3)],
        "bytearray": bytearray(b"ab" * 100_000),
    }


def through_pool(package):
    with package.get_context("fork").Pool(1) as pool:
        value = pool.apply(make, [0])
    table, masked = value.pop("table"), value["masked"]
    note_in_store(is_in_store(table["x"].chunk(0).buffers()[1].address))
    masks = [describe(value[name].mask) for name in ("masked", "fortran masked")]
    texts = [
        (type(item).__name__, hash_of(item))
        for item in (*value.pop("bytes"), value.pop("bytearray"))
    ]
    return (
        describe(value),
        value["measured"].unit,
        masks,
        masked.fill_value,
        table.equals(make(0)["table"]),
        texts,
    )


def hash_of(data):
    return describe(np.frombuffer(bytes(data), np.uint8))


for package in (multiprocessing, multiprocess):
    SCENARIOS[f"values_{package.__name__}"] = functools.partial(through_pool, package)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
