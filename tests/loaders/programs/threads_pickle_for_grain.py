"""Prints how many copies four threads make when they pickle one tensor at once."""

import threading
import types
import cloudpickle
import ebbtide
import torch
from concurrent.futures import ThreadPoolExecutor
from ebbtide.adapters.grain import pickler

pickler.patch(grain := types.SimpleNamespace(cloudpickle=cloudpickle))
store, tensor, start = ebbtide.connect(), torch.zeros(8 << 20), threading.Barrier(4)


def pickle_it(_):
    start.wait()
    return grain.cloudpickle.dumps(tensor)


with ThreadPoolExecutor(4) as threads:
    pickles = list(threads.map(pickle_it, range(4)))
print(store.stats()["live_bytes"] // tensor.nbytes)
