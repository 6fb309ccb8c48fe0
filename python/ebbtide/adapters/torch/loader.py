"""torch's `DataLoader`: batches are collated in the store, and sent as tickets."""

import functools
import os
from typing import Any

from _ebbtide_hooks import PIN_VARIABLE
from ebbtide.adapters import _lanes
from ebbtide.adapters._patching import find, partly
from ebbtide.adapters.torch import bypasses, collate, measuring, orphans, shared_storage


def patch_torch() -> None:
    dataloader = find("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter")
    torch = find(
        "torch",
        "Tensor.untyped_storage",
        "_C._has_storage",
        "_C.DisableTorchFunctionSubclass",
        "_tensor._rebuild_from_type_v2",
        "_utils._get_obj_state",
        "frombuffer",
    )
    collate.patch()
    _mark_queues_of(dataloader._MultiProcessingDataLoaderIter)
    shared_storage.patch(torch.UntypedStorage)
    partly("torch", "a worker may outlast a trainer that is killed", orphans.patch)
    partly("torch", "its loaders are not measured", measuring.patch_torch)
    partly("torch", "tensors in its own shared memory are not counted", bypasses.patch)
    if os.environ.get(PIN_VARIABLE):
        from ebbtide.adapters.torch import pinning

        pinning.patch()


def patch_torchdata() -> None:
    iterator = "_StatefulMultiProcessingDataLoaderIter"
    module = find("torchdata.stateful_dataloader.stateful_dataloader", iterator)
    _mark_queues_of(getattr(module, iterator))
    partly("torchdata", "its loaders are not measured", measuring.patch_torchdata)


def patch_nodes() -> None:
    partly("torchdata", "its nodes are not measured", measuring.patch_nodes)


def _mark_queues_of(iterator: Any) -> None:
    stock_init = iterator.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with _lanes.carrying_tensors():
            stock_init(self, *args, **kwargs)

    iterator.__init__ = __init__
