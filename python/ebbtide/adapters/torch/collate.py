"""Building a loader's batches in the store, so that sending them copies nothing."""

import functools
import sys
from typing import Any

from ebbtide._codec import storages, tensors
from ebbtide._codec.packer import LARGE_BYTES
from ebbtide._process.notices import note_partial
from ebbtide._transport.lane import Lane, open_lanes
from ebbtide.adapters._patching import find
from ebbtide.adapters.torch import joining


def _workers_lane() -> Lane | None:
    if sys.modules["torch"].utils.data.get_worker_info() is None:
        return None
    return next((lane for lane in open_lanes() if lane.carries_tensors), None)


def _new_storage(lane: Lane, nbytes: int) -> Any:
    buffer = lane.reserve(nbytes) if nbytes >= LARGE_BYTES else None
    if buffer is None:
        return sys.modules["torch"].UntypedStorage(nbytes, device="cpu")
    return storages.storage_over(buffer)


def _collate_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """As in stock workers, the result is contiguous and has the first sample's dtype."""
    torch, first, lane = sys.modules["torch"], batch[0], _workers_lane()
    if lane is None or not tensors.is_plain(first):
        stock = torch.utils.data._utils.collate.collate_tensor_fn
        return stock(batch, collate_fn_map=collate_fn_map)
    shape = (len(batch), *first.shape)
    storage = _new_storage(lane, len(batch) * first.numel() * first.element_size())
    if type(first) is torch.Tensor:
        out = first.new_empty(0).set_(storage, 0, shape)
    else:
        # The very calls that stock makes, since a subclass sees them.
        typed = torch.TypedStorage(wrap_storage=storage, dtype=first.dtype, _internal=True)
        out = first.new(typed).resize_(*shape)
    return torch.stack(batch, 0, out=out)


def _patch_new_shared(storage_type: Any) -> None:
    """Collate functions build in this to spare torch's copy, as PyTorch Geometric's do."""
    stock = storage_type._new_shared

    @functools.wraps(stock)
    def _new_shared(size: int, *, device: Any = "cpu") -> Any:
        lane = _workers_lane() if str(device) == "cpu" else None
        if lane is None:
            return stock(size, device=device)
        # As a new file is, which a function that pads its batches may count on.
        return _new_storage(lane, size).fill_(0)

    storage_type._new_shared = staticmethod(_new_shared)


def _patch_fetchers(fetcher_type: Any) -> None:
    stock_init = fetcher_type.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        is_default = self.collate_fn is sys.modules["torch"].utils.data.default_collate
        if not is_default and (lane := _workers_lane()):
            self.collate_fn = joining.building_in(lane, self.collate_fn)

    fetcher_type.__init__ = __init__


@functools.cache
def patch() -> None:
    """It takes effect only in a worker whose loader has a lane."""
    collate = find("torch.utils.data._utils.collate", "default_collate_fn_map", "collate_tensor_fn")
    fetch = find("torch.utils.data._utils.fetch", "_BaseDatasetFetcher")
    torch = find("torch", "UntypedStorage._new_shared", "_C._nn.pad_sequence")
    if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = _collate_tensors
    else:
        note_partial("torch", "the program collates tensors itself, so batches are copied once")
    _patch_new_shared(torch.UntypedStorage)
    if joining.is_possible():
        _patch_fetchers(fetch._BaseDatasetFetcher)
