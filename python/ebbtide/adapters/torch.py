"""torch's `DataLoader`: batches are collated in the store, and sent as tickets."""

import functools
import sys
from types import ModuleType
from typing import Any

from ebbtide import _tensors
from ebbtide._transport import LARGE_BYTES
from ebbtide.adapters import _lanes, require


def patch_loader(dataloader: ModuleType) -> None:
    require(dataloader, "_MultiProcessingDataLoaderIter", "_utils")
    require(dataloader._utils, "collate", "worker")
    require(dataloader._utils.collate, "default_collate_fn_map")
    _mark_queues_of(dataloader._MultiProcessingDataLoaderIter)
    collators, tensor = dataloader._utils.collate.default_collate_fn_map, _tensors.tensor_type()
    if collators.get(tensor) is getattr(dataloader._utils.collate, "collate_tensor_fn", False):
        collators[tensor] = _collate_tensors


def patch_stateful_loader(module: ModuleType) -> None:
    require(module, "_StatefulMultiProcessingDataLoaderIter")
    _mark_queues_of(module._StatefulMultiProcessingDataLoaderIter)


def _mark_queues_of(iterator: Any) -> None:
    stock_init = iterator.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with _lanes.carrying_tensors():
            stock_init(self, *args, **kwargs)

    iterator.__init__ = __init__


def _collate_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    torch = sys.modules["torch"]
    data, first = torch.utils.data, batch[0]
    lane = data.get_worker_info() and _lanes.any_lane(for_tensors=True)
    if not lane or type(first) is not torch.Tensor or not _tensors.is_plain(first):
        return data._utils.collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    # As in stock workers, the result is contiguous and has the first sample's dtype.
    shape = (len(batch), *first.shape)
    nbytes = len(batch) * first.numel() * first.element_size()
    buffer = lane.reserve(nbytes) if nbytes >= LARGE_BYTES else None
    if buffer is None:
        out = first.new_empty(shape)
    else:
        out = first.new_empty(0).set_(_tensors.storage_over(buffer), 0, shape)
    return torch.stack(batch, 0, out=out)
