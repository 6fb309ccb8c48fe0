"""Prints what the parent, and each of Grain's workers, sees of the holdings."""

import json

import ebbtide
import numpy as np
from holdings import holdings, look


class Source:
    def __init__(self, held):
        self.held = held

    def __len__(self):
        return 2

    def __getitem__(self, _):
        self.held["ref"] = ebbtide.get(self.held["ref"])
        return json.dumps(look(self.held))


if __name__ == "__main__":
    import absl.flags
    import grain
    import torch

    absl.flags.FLAGS.mark_as_parsed()
    held = holdings(ebbtide.connect())
    held["stored tensor"] = ebbtide.get(ebbtide.put(torch.arange(1 << 20)))[5:]
    held["tensor"] = torch.arange(1 << 20).reshape(1024, -1).T
    source = Source(held | {"ref": ebbtide.put(np.ones(3))})
    samples = grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(0, 0))
    iterator = iter(samples.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))
    before = ebbtide.connect().stats()["live_bytes"]
    seen = [json.loads(next(iterator)) for _ in range(2)]
    assert ebbtide.connect().stats()["live_bytes"] - before < 9 << 20
    print(json.dumps([look(held | {"ref": ebbtide.get(source.held["ref"])}), *seen]))
