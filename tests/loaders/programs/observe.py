"""Describes values so that two runs can be compared, and runs a program's scenarios."""

import dataclasses
import json
import os
import sys
import zlib
from collections.abc import Mapping

import numpy as np

SCENARIOS = {}
_seen_in_store = []


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def loader_class():
    """torch's, unless the test asks for ours."""
    return __import__(
        "ebbtide.torch" if os.environ.get("LOADER_CLASS") else "torch.utils.data", fromlist=["_"]
    ).DataLoader


def main():
    """Prints each scenario's result, and whether it saw memory of the store."""
    results = {}
    for name in sys.argv[1:] or SCENARIOS:
        _seen_in_store.clear()
        results[name] = {"result": SCENARIOS[name](), "in_store": any(_seen_in_store)}
    print(json.dumps(results))


def is_in_store(address):
    with open("/proc/self/maps") as maps:
        spans = (line.split()[0].split("-") for line in maps if "ebbtide-arena" in line)
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def note_in_store(is_there):
    _seen_in_store.append(is_there)


def _is_tensor(value):
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def describe(value):
    """Values, types, dtypes, strides, writability, and which leaves share memory."""
    leaves = []
    structure = _describe(value, leaves)
    spans = [_span(leaf) for leaf in leaves]
    _seen_in_store.extend(is_in_store(start) for start, end in spans if end - start >= 65536)
    overlaps = [
        (i, j, b[0] - a[0], leaves[i] is leaves[j])
        for i, a in enumerate(spans)
        for j, b in enumerate(spans[:i])
        if max(a[0], b[0]) < min(a[1], b[1])
    ]
    return structure, overlaps


def _span(leaf):
    if _is_tensor(leaf):
        start, size, steps = leaf.data_ptr(), leaf.element_size(), leaf.stride()
        steps = [step * size for step in steps]
    else:
        start, size, steps = leaf.ctypes.data, leaf.itemsize, leaf.strides
    reach = sum((side - 1) * abs(step) for side, step in zip(leaf.shape, steps, strict=True))
    return start, start if 0 in leaf.shape else start + reach + size


def _describe(value, leaves):
    kind = type(value).__name__
    if _is_tensor(value):
        return _describe_tensor(value, leaves)
    if isinstance(value, np.ndarray):
        leaves.append(value)
        data = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        # Grain's own subclass is the one documented difference.
        kind = kind.replace("SharedMemoryArray", "ndarray")
        strides = [step for step, side in zip(value.strides, value.shape, strict=True) if side > 1]
        layout = value.shape, strides if value.size else None, value.flags.writeable
        return kind, repr(value.dtype), repr(value.dtype.metadata), layout, zlib.crc32(data)
    if dataclasses.is_dataclass(value):
        return kind, _describe(vars(value), leaves)
    if isinstance(value, Mapping):
        return kind, [(key, _describe(item, leaves)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return kind, [_describe(item, leaves) for item in value]
    return repr(value)


def _describe_tensor(tensor, leaves):
    torch = sys.modules["torch"]
    head = type(tensor).__name__, str(tensor.dtype), str(tensor.layout), tensor.requires_grad
    if tensor.is_nested:
        return head, _describe(list(tensor.unbind()), [])
    if tensor.layout is not torch.strided:
        return head, _describe(tensor.to_dense(), [])
    leaves.append(tensor)
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    return head, tuple(tensor.shape), tensor.stride(), zlib.crc32(data)
