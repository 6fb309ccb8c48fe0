"""Strided tensors and their subclasses, of which only the ranges in use are sent.

Any other kind of tensor pickles itself, down to strided tensors or to whole storages.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from ebbtide._codec import storages
from ebbtide._codec.packer import Packer
from ebbtide._codec.storages import ALIGNMENT, WHOLE_BYTES
from ebbtide._native import Buffer

_PICKLING = ("__reduce_ex__", "_reduce_ex_internal", "__torch_dispatch__")


def is_plain(tensor: Any) -> bool:
    """Whether its bytes and geometry are all that there is to a tensor."""
    torch = sys.modules["torch"]
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (hasattr(tensor, "has_names") and tensor.has_names())
        and torch._C._has_storage(tensor)
    )


def reduce_tensor(tensor: Any, packer: Packer) -> Any:
    if not packer.takes_tensors:
        return NotImplemented
    torch = sys.modules["torch"]
    kind: Any = type(tensor)
    if kind is torch.Tensor:
        if not packer.imitates_torch_queues and (tensor.requires_grad or tensor.__dict__):
            if not is_plain(tensor):
                return NotImplemented
            arguments = tensor.detach(), tensor.requires_grad
            return _requiring_grad, arguments, tensor.__dict__ or None, None, None, _set_attributes
        arguments = _describe(tensor, packer)
        return NotImplemented if arguments is None else (_tensor, arguments)
    if not _pickles_as_a_tensor(kind):
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():
        arguments = _describe(tensor, packer)
    if arguments is None:
        return NotImplemented
    # As `Tensor.__reduce_ex__` has it, but for the tensor inside.
    state = torch._utils._get_obj_state(tensor)
    return torch._tensor._rebuild_from_type_v2, (_tensor, kind, arguments, state)


@functools.lru_cache(256)
def _pickles_as_a_tensor(kind: Any) -> bool:
    base = sys.modules["torch"].Tensor
    return all(getattr(kind, name, None) is getattr(base, name, None) for name in _PICKLING)


def _describe(tensor: Any, packer: Packer) -> Any:
    """The arguments for `_tensor`. `None` for one that has to pickle itself."""
    if tensor.requires_grad or not is_plain(tensor):
        return None
    storage = tensor.untyped_storage()
    if packer.imitates_torch_queues and storage.is_shared():
        return None
    nbytes, offset = storage.nbytes(), tensor.storage_offset()
    shape, strides, used = (*tensor.shape,), tensor.stride(), None
    if nbytes > WHOLE_BYTES and not (tensor.nbytes == nbytes and tensor.is_contiguous()):
        size = tensor.element_size()
        reach = sum((side - 1) * step for side, step in zip(shape, strides, strict=True))
        start = min(offset * size, nbytes)
        end = start + (reach + 1) * size if tensor.numel() else start
        used = start - start % ALIGNMENT, min(end + -end % ALIGNMENT, nbytes)
    return storages.cell_for(storage, nbytes, packer, used), tensor.dtype, offset, shape, strides


def _tensor(cell: list[Any], dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    if len(cell) == 1 and type(buffer := cell[0]) is Buffer:
        count, rest = divmod(len(buffer), dtype.itemsize)
        if count and not rest:
            # The storage comes with a tensor, which is quicker to shape than another is to make.
            tensor, cell[0] = storages.tensor_over(buffer, dtype)
            is_whole = not offset and shape == (count,) and strides == (1,)
            return tensor if is_whole else tensor.as_strided_(shape, strides, offset)
    storage = storages.load(cell)
    if len(cell) > 1:
        offset -= storages.distance_moved(cell, offset * dtype.itemsize) // dtype.itemsize
    empty = sys.modules["torch"].empty(0, dtype=dtype, device="cpu")
    return empty.set_(storage, offset, shape, strides)


def _requiring_grad(tensor: Any, requires_grad: bool) -> Any:
    return tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)
