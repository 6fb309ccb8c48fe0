"""Collate functions that stack, join and pad their samples themselves, with no word of ebbtide."""

import itertools
import random

import torch
from observe import describe, is_in_store, loader_class, main, note_in_store, scenario
from torch.nn.utils.rnn import pad_sequence

DataLoader = loader_class()


def sample(draw, shape, dtype):
    tensor = torch.arange(torch.Size(shape).numel()).add(draw.randrange(99)).to(dtype)
    order = draw.choice([None, None, "channels last", "reversed"])
    if order == "reversed":
        return tensor.view(shape[::-1]).permute(*reversed(range(len(shape))))
    if order == "channels last" and len(shape) == 4:
        return tensor.view(shape).contiguous(memory_format=torch.channels_last)
    return tensor.view(shape)


def generated_call(seed):
    draw = random.Random(seed)
    shape = draw.choice([(90_000,), (300, 300), (3, 170, 170), (2, 3, 120, 120), (2, 1, 200, 200)])
    dtypes = draw.choice([[torch.float32]] * 3 + [[torch.uint8], [torch.int32, torch.float64]])
    name, style = draw.choice(["stack", "cat", "concat", "pad"]), draw.random()
    is_ragged = name == "pad" or draw.random() < 0.1
    samples = [
        sample(
            draw if style < 0.3 else random.Random(style),
            (shape[0] - (draw.randrange(3) if is_ragged else 0), *shape[1:]),
            dtype,
        )
        for dtype in itertools.islice(itertools.cycle(dtypes), draw.randint(1, 5))
    ]
    try:
        if name == "pad":
            return pad_sequence(samples, draw.random() < 0.5, draw.choice([0, -1, 2.5, 1e9]))
        return getattr(torch, name)(samples, dim=draw.choice([0, 0, 0, 1, 2, -1, 4]))
    except (RuntimeError, IndexError) as error:
        return str(error)


def load(count, collate):
    return DataLoader(range(count), None, num_workers=1, collate_fn=collate)


@scenario
def generated_calls():
    return [describe(batch) for batch in load(150, generated_call)]


SAMPLES = [torch.full((100 + n, 100), float(n)) for n in range(8)]


def as_pytorch_geometric_does():
    first = SAMPLES[0]
    storage = first.untyped_storage()._new_shared(sum(sample.nbytes for sample in SAMPLES))
    return torch.cat(SAMPLES, out=first.new(storage).resize_(sum(map(len, SAMPLES)), 100))


class Marked(torch.Tensor):
    pass


def where_they_are_built(_):
    built = [
        torch.utils.data.default_collate([SAMPLES[0]] * 8),
        torch.utils.data.default_collate([SAMPLES[0].as_subclass(Marked)] * 8),
        as_pytorch_geometric_does(),
        torch.cat(SAMPLES),
        torch.stack([SAMPLES[0]] * 8, 1),
        pad_sequence(SAMPLES),
        torch.nested.nested_tensor(SAMPLES, layout=torch.jagged).values(),
    ]
    return [is_in_store(tensor.data_ptr()) for tensor in built]


@scenario
def built_in_place():
    note_in_store(all(list(load(3, where_they_are_built))[-1]))
    return True


class Watching(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.cat:
            return "it is cat"
        return super().__torch_function__(func, types, args, kwargs)


KEPT = []


def unusual_uses(step):
    grown, refilled = torch.cat(SAMPLES), torch.cat(SAMPLES)
    alias = grown[:2]
    grown.resize_(2000, 100)[len(refilled) :] = 0
    grown[0] = step
    torch.cat(SAMPLES * 2, out=refilled.resize_(0))
    learned = torch.cat([sample.clone().requires_grad_() for sample in SAMPLES])
    watched = torch.cat([sample.as_subclass(Watching) for sample in SAMPLES])
    KEPT.append(torch.cat(SAMPLES) if step < 2 else KEPT[-1])
    shared = torch.cat(SAMPLES).share_memory_()
    facts = watched, learned.grad_fn.name(), {torch.cat: "cat"}[torch.cat], shared.is_shared()
    return grown, alias, refilled, KEPT[-1], shared, facts


@scenario
def results_behave_as_usual():
    return [describe(batch) for batch in load(4, unusual_uses)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
