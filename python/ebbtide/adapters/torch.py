"""torch's `DataLoader`: batches are collated in the store, and sent as tickets."""

import functools
import os
import sys
from typing import Any

from _ebbtide_hooks import PIN_VARIABLE
from ebbtide import _tensors
from ebbtide._transport import LARGE_BYTES
from ebbtide.adapters import _lanes, _shared_storage, find


def patch_torch() -> None:
    dataloader = find("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter")
    collate = find("torch.utils.data._utils.collate", "default_collate_fn_map", "collate_tensor_fn")
    torch = find("torch", "Tensor.untyped_storage", "_C._has_storage", "frombuffer")
    _mark_queues_of(dataloader._MultiProcessingDataLoaderIter)
    if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = collate_tensors
    _shared_storage.patch(torch.UntypedStorage)
    if os.environ.get(PIN_VARIABLE):
        from ebbtide.cuda import loader

        loader.patch()


def patch_torchdata() -> None:
    iterator = "_StatefulMultiProcessingDataLoaderIter"
    module = find("torchdata.stateful_dataloader.stateful_dataloader", iterator)
    _mark_queues_of(getattr(module, iterator))


def _mark_queues_of(iterator: Any) -> None:
    stock_init = iterator.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with _lanes.carrying_tensors():
            stock_init(self, *args, **kwargs)

    iterator.__init__ = __init__


def collate_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    torch = sys.modules["torch"]
    data, first = torch.utils.data, batch[0]
    lanes = _lanes.open_lanes() if data.get_worker_info() else []
    lane = next((lane for lane in lanes if lane.carries_tensors), None)
    if lane is None or type(first) is not torch.Tensor or not _tensors.is_plain(first):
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
