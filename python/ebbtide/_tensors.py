"""Tensors as bytes and back, with their strides and their overlaps."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from ebbtide._native import Buffer

# The blob's number, and the dtype, storage offset, shape and strides.
Entry: TypeAlias = tuple[int, Any, int, tuple[int, ...], tuple[int, ...]]

_ALIGNMENT = 64
# A storage is sent whole unless that would waste more than this, and more than half of it.
_WASTE_BYTES = 4096


def tensor_type() -> type | None:
    """`torch.Tensor`, if the program has imported torch."""
    return getattr(sys.modules.get("torch"), "Tensor", None)


def is_plain(tensor: Any) -> bool:
    """Whether its bytes and geometry are all that there is to a tensor."""
    return (
        tensor.is_cpu
        and tensor.layout is sys.modules["torch"].strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (hasattr(tensor, "has_names") and tensor.has_names())
        and sys.modules["torch"]._C._has_storage(tensor)
    )


def lay_out(tensors: list[Any], blobs: list[Any]) -> list[Entry]:
    """Adds blobs for the bytes that `tensors` use. Those that overlap share a blob."""
    by_storage: dict[tuple[int, int], list[int]] = {}
    for number, tensor in enumerate(tensors):
        storage = tensor.untyped_storage()
        # An empty storage has no address to tell it from others.
        key = storage.data_ptr() or -number - 1, storage.nbytes()
        by_storage.setdefault(key, []).append(number)
    entries: dict[int, Entry] = {}
    for (address, nbytes), numbers in by_storage.items():
        for start, end, members in _regions(tensors, numbers, nbytes):
            for number in members:
                tensor = tensors[number]
                offset = max(tensor.storage_offset() - start // tensor.element_size(), 0)
                entries[number] = (
                    len(blobs),
                    tensor.dtype,
                    offset,
                    (*tensor.shape,),
                    tensor.stride(),
                )
            storage = tensors[members[0]].untyped_storage()
            blobs.append(Buffer.foreign(max(address, 0) + start, end - start, storage))
    return [entries[number] for number in range(len(tensors))]


def _regions(
    tensors: list[Any], numbers: list[int], nbytes: int
) -> list[tuple[int, int, list[int]]]:
    """The byte ranges of one storage to send, each with the tensors that lie in it."""
    if nbytes > _WASTE_BYTES:
        regions: list[tuple[int, int, list[int]]] = []
        for start, end, number in sorted((*_extent(tensors[n], nbytes), n) for n in numbers):
            if regions and start < regions[-1][1]:
                first, last, members = regions[-1]
                members.append(number)
                regions[-1] = first, max(last, end), members
            else:
                regions.append((start, end, [number]))
        if 2 * sum(end - start for start, end, _ in regions) < nbytes:
            return regions
    return [(0, nbytes, numbers)]


def _extent(tensor: Any, nbytes: int) -> tuple[int, int]:
    size = tensor.element_size()
    start = min(tensor.storage_offset() * size, nbytes)
    reach = sum((side - 1) * step for side, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = start + (reach + 1) * size if tensor.numel() else start
    return start - start % _ALIGNMENT, min(end, nbytes)


def build(entries: list[Entry], blob: Callable[[int, bool], Any]) -> list[Any]:
    """Tensors have no read-only flag, so their blobs are always asked for as writable."""
    import torch

    storages: dict[int, Any] = {}
    tensors = []
    for number, dtype, offset, shape, strides in entries:
        if number not in storages:
            storages[number] = storage_over(blob(number, True))
        tensors.append(
            torch.empty(0, dtype=dtype, device="cpu").set_(storages[number], offset, shape, strides)
        )
    return tensors


def storage_over(buffer: Any) -> Any:
    torch = sys.modules["torch"]
    if not len(buffer):
        return torch.UntypedStorage(0, device="cpu")
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    # `share_memory_()` moves a storage's data, and NumPy arrays made before then still need it.
    storage._ebbtide_buffer = buffer
    return storage
