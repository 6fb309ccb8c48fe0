"""torch's loaders and shared memory, with no word of ebbtide."""

import functools
import inspect
import os
import pickle
import signal

import generate
import numpy as np
import torch
import torch.multiprocessing as mp
from observe import SCENARIOS, describe, loader_class, main, scenario
from torch.utils.data import Dataset, IterableDataset, get_worker_info

DataLoader = loader_class()


class Samples(Dataset):
    def __init__(self, length=24, trouble=None):
        self.length, self.trouble = length, trouble

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        if i == 9 and self.trouble == "raise":
            raise KeyError("sample 9")
        if i == 9 and self.trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        image = torch.full((3, 64, 64), float(i)).permute(1, 2, 0)
        extra = generate.Pair(np.full((100, 100), i, np.int16), [i / 2, f"s{i}"])
        return {"image": image, "label": i, "extra": extra, "noise": torch.rand(2)}


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (Samples()[i] for i in range(worker.id, 21, worker.num_workers))


def load(dataset=None, **options):
    options = {"batch_size": 4, "num_workers": 2} | options
    dataset = Samples() if dataset is None else dataset
    return DataLoader(dataset, generator=torch.Generator().manual_seed(1), **options)


def everything(loader):
    return [describe(batch) for batch in loader]


def generated(seeds):
    return generate.batch(seeds[0], [generate.tensor, generate.tensor, generate.array])


def with_method(method):
    loader = load(
        shuffle=True, multiprocessing_context=method, persistent_workers=True, num_workers=1
    )
    return [everything(loader) for _ in range(2)]


for method in mp.get_all_start_methods():
    SCENARIOS[f"persistent_{method}"] = functools.partial(with_method, method)


@scenario
def generated_batches():
    return everything(load(range(120), batch_size=1, collate_fn=generated))


@scenario
def iterable_dataset():
    return everything(load(Stream()))


@scenario
def several_loaders_at_once():
    return everything(zip(load(), load(Stream()), load(batch_size=None), strict=False))


@scenario
def out_of_order():
    options = (
        {"in_order": False}
        if "in_order" in inspect.signature(torch.utils.data.DataLoader).parameters
        else {}
    )
    # Whichever worker is free makes a batch, from its own generator, so the noise varies in stock.
    batches = [batch | {"noise": batch["noise"].shape} for batch in load(**options)]
    return everything(sorted(batches, key=lambda batch: batch["label"][0]))


def views_of_the_default(samples):
    image = torch.utils.data.default_collate(samples)["image"]
    return image[:, :-1], image[:, 1:], image


@scenario
def aliases_stay_aliased():
    batches = list(load(collate_fn=views_of_the_default))
    batches[0][0].add_(100)
    return everything(batches)


@scenario
def slices_of_a_large_tensor():
    return everything(load(torch.arange(4e5).reshape(10, 200, 200), batch_size=None))


def unusual(_):
    dense = torch.eye(200)
    return [
        dense.to_sparse(),
        torch.nested.nested_tensor([dense, dense[:5]]),
        dense.clone().requires_grad_(),
        torch.nn.Parameter(dense.clone()),
        dense.clone().share_memory_(),
        dense,
    ]


@scenario
def unusual_tensors():
    return everything(load(range(2), batch_size=1, collate_fn=unusual))


@scenario
def edits_in_place_and_kept_batches():
    batches = []
    for batch in load(Samples(96)):
        batch["image"] *= 2
        batch["label"] += 1
        batches.append(batch)
    return everything(batches)


@scenario
def a_forked_child_keeps_its_batch():
    batches = iter(load(Samples(200)))
    batch = next(batches)
    go, report = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        os.read(go[0], 1)
        os.write(report[1], pickle.dumps(batch["image"].numpy().sum(axis=(1, 2, 3)).tolist()))
        os._exit(0)
    del batch
    rest = everything(batches)
    os.write(go[1], b"!")
    os.waitpid(pid, 0)
    return pickle.loads(os.read(report[0], 1000)), rest


def troubled(trouble):
    seen = []
    try:
        for batch in load(Samples(trouble=trouble), num_workers=1, prefetch_factor=1):
            seen.append(describe(batch))
    except (KeyError, RuntimeError) as error:
        return type(error).__name__, seen if trouble == "raise" else None, everything(load())


SCENARIOS["worker_raises"] = functools.partial(troubled, "raise")
SCENARIOS["worker_dies"] = functools.partial(troubled, "die")


def add_one(queue):
    queue.get().add_(1)


def child_adds_one(tensor):
    queue = mp.SimpleQueue()
    child = mp.Process(target=add_one, args=(queue,))
    child.start()
    queue.put(tensor)
    child.join()


@scenario
def a_tensor_through_a_queue_is_shared():
    tensor = torch.zeros(300, 300)
    row = tensor[5]
    child_adds_one(tensor)
    return tensor.is_shared(), row.is_shared(), describe([tensor, row])


@scenario
def a_batch_can_be_shared():
    batches = iter(load(Samples(96)))
    image = next(batches)["image"]
    array = image.numpy()
    image.share_memory_()
    everything(batches)
    before = array.sum().item()
    child_adds_one(image)
    return image.is_shared(), before, describe(image)


def train(model, rank):
    model(torch.full((2, 64), rank + 1.0)).sum().backward()
    # What SGD does, without the seconds that an optimiser takes to import torch's compiler.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(parameter.grad, alpha=-0.1)


@scenario
def hogwild():
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64).share_memory()
    for rank, method in enumerate(["fork", "spawn"]):
        child = mp.get_context(method).Process(target=train, args=(model, rank))
        child.start()
        child.join()
    return describe(dict(model.state_dict()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
