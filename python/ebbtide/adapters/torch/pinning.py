"""Has a loader's pin-memory thread pin the batches that it receives, where it would copy them."""

import functools
import sys
import threading
from typing import Any

from ebbtide._codec import storages, tensors
from ebbtide.adapters._patching import find
from ebbtide.cuda import pinner

# Has a `pinner` on pin-memory threads. Elsewhere the caller still has the unpinned tensor.
_thread = threading.local()


def patch() -> None:
    module = find("torch.utils.data._utils.pin_memory", "_pin_memory_loop", "pin_memory")
    stock_loop, stock_pin = module._pin_memory_loop, module.pin_memory
    # Now, so that a bad setting is reported to the program and not on that thread.
    pinner.of_this_process()

    @functools.wraps(stock_loop)
    def loop(*args: Any, **kwargs: Any) -> Any:
        _thread.pinner = pinner.of_this_process()
        return stock_loop(*args, **kwargs)

    # torch walks a batch by calling this name again.
    @functools.wraps(stock_pin)
    def pin_memory(data: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = type(data) is sys.modules["torch"].Tensor and hasattr(_thread, "pinner")
        pinned = _pin_in_place(data) if is_ours else None
        return stock_pin(data, *args, **kwargs) if pinned is None else pinned

    module._pin_memory_loop, module.pin_memory = loop, pin_memory


def _pin_in_place(tensor: Any) -> Any:
    if not tensors.is_plain(tensor) or tensor.requires_grad:
        return None
    storage = tensor.untyped_storage()
    buffer = storages.buffer_of(storage)
    # Stock pinning copies overlapping tensors apart, so only the first stays where it is.
    if buffer is None or hasattr(storage, "_ebbtide_taken"):
        return None
    view = _thread.pinner.show(buffer)
    if view is None:
        return None
    storage._ebbtide_taken = True
    pinned = sys.modules["torch"].empty(0, dtype=tensor.dtype, device="cpu")
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return pinned.set_(storages.storage_over(view), *geometry)
