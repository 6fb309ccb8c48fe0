"""A `DataLoader` that uses the store, and patches nothing but its own workers."""

import multiprocessing
import multiprocessing.context
import multiprocessing.queues
import multiprocessing.util
import pickle
from typing import Any

import torch.utils.data

from ebbtide._transport import parcel
from ebbtide._transport.lane import Lane
from ebbtide.adapters import _lanes, _patching
from ebbtide.adapters.multiprocessing import open_lane

__all__ = ["DataLoader"]


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """`torch.utils.data.DataLoader`, with the same arguments, whose batches go through the store.

    It uses only the `multiprocessing_context` argument, so it keeps working when a trainer
    rebuilds the loader.
    """

    multiprocessing_context: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.num_workers > 0 and not isinstance(self.multiprocessing_context, _Context):
            self.multiprocessing_context = _Context(self.multiprocessing_context)


class _Packed:
    """Is packed when the feeder thread pickles it, and unpickles as the value itself."""

    def __init__(self, lane: Lane, value: object) -> None:
        self._lane, self._value = lane, value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (parcel.dumps(self._lane, self._value),)


class _Queue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    def __init__(self, maxsize: int, context: Any) -> None:
        super().__init__(maxsize, ctx=context)
        with _lanes.carrying_tensors():
            self._lane = open_lane()
        multiprocessing.util.register_after_fork(self, lambda _: _patch_collation())

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(obj if self._lane is None else _Packed(self._lane, obj), block, timeout)

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._lane and _lanes.hand_over(self._lane)

    def __setstate__(self, state: Any) -> None:
        stock, handed = state
        super().__setstate__(stock)
        self._lane = handed and _lanes.take_over(*handed)
        _patch_collation()


def _patch_collation() -> None:
    _patching.apply("torch.collate", "patch", torch)


class _Context(multiprocessing.context.BaseContext):
    """Another context, or else the default one, but for its queues."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def get_context(self, method: Any = None) -> Any:
        return (self._inner or multiprocessing).get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self.get_context().get_start_method(allow_none)

    @property
    def Process(self) -> Any:
        return self.get_context().Process

    def Queue(self, maxsize: int = 0) -> Any:
        return _Queue(maxsize, self.get_context())
