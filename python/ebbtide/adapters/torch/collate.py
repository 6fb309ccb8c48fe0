"""Building a loader's batches in the store, so that sending them copies nothing."""

import functools
import sys
from typing import Any

from ebbtide._codec import storages, tensors
from ebbtide._codec.packer import LARGE_BYTES
from ebbtide._transport.lane import Lane, open_lanes


def _workers_lane() -> Lane | None:
    if sys.modules["torch"].utils.data.get_worker_info() is None:
        return None
    return next((lane for lane in open_lanes() if lane.carries_tensors), None)


def _new_storage(lane: Lane, nbytes: int) -> Any:
    buffer = lane.reserve(nbytes) if nbytes >= LARGE_BYTES else None
    if buffer is None:
        return sys.modules["torch"].UntypedStorage(nbytes, device="cpu")
    return storages.storage_over(buffer)


def collate_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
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


def patch_new_shared(storage_type: Any) -> None:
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
