"""Prints how often Grain asked its futures, and what its metric recorded."""

import concurrent.futures
import types
import grain
from grain._src.python.dataset.transformations import prefetch

recorded, asked, done = [], [], concurrent.futures.Future.done
prefetch._prefetch_ready_elements = types.SimpleNamespace(Record=recorded.append)
concurrent.futures.Future.done = lambda self: asked.append(0) or done(self)
iterator = iter(grain.MapDataset.range(300).to_iter_dataset(grain.ReadOptions(2, 100)))
for step in range(350):
    if step == 100:
        iterator.set_state({"next_index": 50})
    iterator.start_prefetch()
    concurrent.futures.wait(iterator._buffer)
    next(iterator)
print(len(asked), *recorded)
