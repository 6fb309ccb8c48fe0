"""Has a collate function's `torch.stack`, `cat` and `pad_sequence` build in the store.

They are replaced only while the function runs, so nothing else pays for it or notices it. Whatever
is unusual about a call, torch's own function answers it.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

from ebbtide._codec import storages, tensors
from ebbtide._transport.lane import Lane

# A smaller result is as quickly copied when it is sent.
_LEAST_BYTES = 256 * 1024
# Smaller samples are quicker to pad in torch's own loop.
_LEAST_PADDED_SAMPLE_BYTES = 16 * 1024


def _size_if_usual(samples: Any) -> int:
    """The bytes in a list of plain tensors of one dtype, if they are worth it. Otherwise 0."""
    torch = sys.modules["torch"]
    if type(samples) not in (list, tuple) or not samples or type(samples[0]) is not torch.Tensor:
        return 0
    first = samples[0]
    # An estimate, which spares small batches the look at each sample.
    if not tensors.is_plain(first) or 4 * first.nbytes * len(samples) < _LEAST_BYTES:
        return 0
    dtype, layout, nbytes = first.dtype, first.layout, 0
    for sample in samples:
        if type(sample) is not torch.Tensor or sample.dtype is not dtype or sample.requires_grad:
            return 0
        if not sample.is_cpu or sample.layout is not layout or sample.is_nested:
            return 0
        nbytes += sample.nbytes
    return nbytes if nbytes >= _LEAST_BYTES else 0


def _empty_with_room(lane: Lane, nbytes: int, like: Any) -> Any:
    """A tensor with no elements, so that torch gives it the shape and strides of its result."""
    if not nbytes or (buffer := lane.reserve(nbytes)) is None:
        return None
    storage = storages.storage_over(buffer)
    storage._ebbtide_stands_for_heap = True
    return like.new_empty(0).set_(storage, 0, (0,))


def _cat(lane: Lane, stock: Any, /, tensors: Any, dim: int = 0) -> Any:
    if not (nbytes := _size_if_usual(tensors)):
        return None
    out = _empty_with_room(lane, nbytes, tensors[0])
    return None if out is None else stock(tensors, dim, out=out)


def _stack(lane: Lane, stock: Any, /, tensors: Any, dim: int = 0) -> Any:
    if not _size_if_usual(tensors):
        return None
    # With `out`, the result is contiguous. Without, that of channels-last samples is not.
    first = tensors[0]
    if not ((dim == 0 and first.ndim <= 3) or (first.is_contiguous() and 1 not in first.shape)):
        return None
    out = _empty_with_room(lane, first.nbytes * len(tensors), first)
    return None if out is None else stock(tensors, dim, out=out)


def _pad(lane: Lane, _: Any, samples: Any, batch_first: bool, value: float, side: str) -> Any:
    nbytes = _size_if_usual(samples)
    if nbytes < _LEAST_PADDED_SAMPLE_BYTES * len(samples) or not nbytes or side != "right":
        return None
    first, shapes = samples[0], [sample.shape for sample in samples]
    if type(batch_first) is not bool or type(value) not in (int, float):
        return None
    if any(not shape or shape[1:] != shapes[0][1:] for shape in shapes):
        return None
    count, longest, rest = len(samples), max(shape[0] for shape in shapes), shapes[0][1:]
    gaps = [longest - shape[0] for shape in shapes]
    filling = first.new_full((max(gaps), *rest), float(value))
    out = _empty_with_room(lane, count * longest * rest.numel() * first.itemsize, first)
    if out is None:
        return None
    storage, cat = out.untyped_storage(), sys.modules["torch"].cat
    pieces = [(sample, filling[:gap]) for sample, gap in zip(samples, gaps, strict=True)]
    if batch_first:
        cat([*itertools.chain(*pieces)], out=out.set_(storage, 0, (count * longest, *rest)))
        return out.set_(storage, 0, (count, longest, *rest))
    out.set_(storage, 0, (longest, count, *rest))
    for column, (sample, padding) in zip(out.unbind(1), pieces, strict=True):
        column[: len(sample)], column[len(sample) :] = sample, padding
    return out


class _StandIn:
    """Equal to the function that it replaces, which libraries look up in tables."""

    def __init__(self, redirect: "_Redirect", stock: Any, build: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stock)
        self._redirect, self.stock, self._build = redirect, stock, build

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.stock

    def __hash__(self) -> int:
        return hash(self.stock)

    def __reduce__(self) -> Any:
        return self.stock.__reduce__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        redirect = self._redirect
        if not redirect.is_on:
            return self.stock(*args, **kwargs)
        # A subclass or a mode that sees the call may ask whether it `is torch.cat`.
        redirect.switch(False)
        try:
            if "out" in kwargs:
                _move_to_heap(kwargs["out"])
            elif (built := self._try_building(args, kwargs)) is not None:
                return built
            return self.stock(*args, **kwargs)
        finally:
            redirect.switch(True)

    def _try_building(self, args: Any, kwargs: Any) -> Any:
        if sys.modules["torch"]._C._is_torch_function_mode_enabled():
            return None
        try:
            return self._build(self._redirect.lane, self.stock, *args, **kwargs)
        except Exception:
            return None  # The program gets the error of the call that it made.


class _Redirect:
    def __init__(self, lane: Lane) -> None:
        torch = sys.modules["torch"]
        self.lane, self.is_on = lane, False
        builders = {"stack": _stack, "cat": _cat, "concat": _cat, "concatenate": _cat}
        places: list[tuple[Any, str, Any]] = [(torch, *entry) for entry in builders.items()]
        places.append((torch._C._nn, "pad_sequence", _pad))
        self._stand_ins = [
            (vars(module), name, _StandIn(self, getattr(module, name), build))
            for module, name, build in places
        ]

    def switch(self, is_on: bool) -> None:
        self.is_on = is_on
        for names, name, ours in self._stand_ins:
            # A replacement of the program's own stays.
            if names[name] is (ours.stock if is_on else ours):
                names[name] = ours if is_on else ours.stock


def _move_to_heap(tensor: Any) -> None:
    """Only there can a storage grow. One that stock would have made shared need not."""
    torch = sys.modules["torch"]
    if isinstance(tensor, torch.Tensor):
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage() if tensors.is_plain(tensor) else None
        if hasattr(storage, "_ebbtide_stands_for_heap") and storages.buffer_of(storage):
            storage._swap_data_ptr_(storage.clone())  # type: ignore[union-attr]


@functools.cache
def _keep_results_resizable() -> None:
    kind = sys.modules["torch"].Tensor

    def growing(stock: Any) -> Any:
        @functools.wraps(stock)
        def resize(self: Any, *args: Any, **kwargs: Any) -> Any:
            _move_to_heap(self)
            return stock(self, *args, **kwargs)

        return resize

    kind.resize_, kind.resize_as_ = growing(kind.resize_), growing(kind.resize_as_)


def is_possible() -> bool:
    """Before torch 2.12, a result could not be moved out of the store to be resized."""
    return hasattr(sys.modules["torch"].UntypedStorage, "_swap_data_ptr_")


def building_in(lane: Lane, collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    redirect: _Redirect | None = None

    def collate_in_store(samples: Any) -> Any:
        nonlocal redirect
        if redirect is None:
            # What the function imports or compiles at its first call must see torch as it is.
            batch = collate(samples)
            redirect = _Redirect(lane)
            _keep_results_resizable()
            return batch
        redirect.switch(True)
        try:
            return collate(samples)
        finally:
            redirect.switch(False)

    return collate_in_store
