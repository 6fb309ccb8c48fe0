"""Grain's two interfaces, with no word of ebbtide."""

import generate
import grain
import numpy as np
from absl import flags
from observe import describe, main, scenario

WORKERS = grain.MultiprocessingOptions(num_workers=2)
SERIAL = grain.ReadOptions(0, 0)


class Samples:
    def __len__(self):
        return 46

    def __repr__(self):
        return "Samples()"

    def __getitem__(self, i):
        image = np.full((100, 100), i, np.float32)
        return {
            "image": image,
            "label": i,
            "name": "n" * (i % 3 + 1),
            "swapped": np.full(3, i, ">i4"),
        }


def source():
    return grain.MapDataset.source(Samples()).shuffle(seed=1).to_iter_dataset(SERIAL)


def resumed(loader):
    batches = iter(loader)
    first = [describe(next(batches)) for _ in range(3)]
    state = batches.get_state()
    rest = [describe(batch) for batch in batches]
    batches.set_state(state)
    assert [describe(batch) for batch in batches] == rest
    return first, repr(state), rest


@scenario
def dataset_with_state():
    return resumed(source().batch(4).mp_prefetch(WORKERS))


@scenario
def loader_with_state():
    sampler = grain.samplers.IndexSampler(46, grain.sharding.NoSharding(), num_epochs=1)
    operations = [grain.transforms.Batch(4)]
    return resumed(
        grain.DataLoader(
            data_source=Samples(), sampler=sampler, operations=operations, worker_count=2
        )
    )


def plain(value):
    """Grain walks containers itself, and knows only the built-in ones."""
    if isinstance(value, generate.Record):
        return plain(value.payload)
    if isinstance(value, dict | generate.Bag):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


@scenario
def generated_batches():
    def make(seeds):
        return plain(generate.batch(seeds[0], [generate.array]))

    seeds = grain.MapDataset.range(60).to_iter_dataset(SERIAL)
    return [describe(batch) for batch in seeds.batch(1, batch_fn=make).mp_prefetch(WORKERS)]


class Reusing:
    """Hands out the same arrays again and again, as some decoders do."""

    def __init__(self):
        self.arrays = [np.zeros(20), np.zeros((200, 200))]

    def __call__(self, i):
        for array in self.arrays:
            array[...] = i
        return self.arrays


@scenario
def a_source_that_reuses_its_arrays():
    numbers = grain.MapDataset.range(40).to_iter_dataset(SERIAL).map(Reusing())
    options = grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=8)
    return [describe(batch) for batch in list(numbers.mp_prefetch(options))]


if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    main()
