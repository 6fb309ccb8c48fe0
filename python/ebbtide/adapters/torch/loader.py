"""torch's `DataLoader`: batches are collated in the store, and sent as tickets."""

import functools
import os
from typing import Any

from _ebbtide_hooks import PIN_VARIABLE
from ebbtide.adapters import _lanes
from ebbtide.adapters._patching import find
from ebbtide.adapters.torch import shared_storage
from ebbtide.adapters.torch.collate import collate_tensors, patch_new_shared


def patch_torch() -> None:
    dataloader = find("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter")
    collate = find("torch.utils.data._utils.collate", "default_collate_fn_map", "collate_tensor_fn")
    torch = find(
        "torch",
        "Tensor.untyped_storage",
        "UntypedStorage._new_shared",
        "_C._has_storage",
        "_C.DisableTorchFunctionSubclass",
        "_tensor._rebuild_from_type_v2",
        "_utils._get_obj_state",
        "frombuffer",
    )
    _mark_queues_of(dataloader._MultiProcessingDataLoaderIter)
    if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = collate_tensors
    patch_new_shared(torch.UntypedStorage)
    shared_storage.patch(torch.UntypedStorage)
    if os.environ.get(PIN_VARIABLE):
        from ebbtide.adapters.torch import pinning

        pinning.patch()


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
