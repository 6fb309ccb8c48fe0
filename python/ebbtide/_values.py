"""Values other than plain arrays and bytes, as the parts of a stored object.

The parts are a pickle, a second pickle that describes the rest, the leaves' blobs, and the
buffers that the value's own classes hand over by pickle protocol 5.
"""

from __future__ import annotations

import io
import math
import operator
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ebbtide import _leaves, _tensors
from ebbtide._errors import InvalidInput
from ebbtide._native import Buffer, Ref, Store
from ebbtide._shared_list import SharedList, by_reference, by_reference_in

if TYPE_CHECKING:
    import numpy as np

_PROTOCOL = 5
_ARRAY_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")

# The store that a value is for, and how long to wait for room in it.
_Target = tuple[Store, float | None]


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, buffers: list[pickle.PickleBuffer], target: _Target | None = None
    ) -> None:
        super().__init__(file, _PROTOCOL, buffer_callback=buffers.append)
        self._target = target
        self.leaves = _leaves.Leaves()
        self.refs: list[Ref] = []
        self._ndarray: Any = _leaves.array_type() or ()
        self._tensor = _tensors.tensor_type()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is Ref:
            self.refs.append(obj)
        elif isinstance(obj, SharedList):
            return by_reference_in(obj, *self._target) if self._target else by_reference(obj)
        elif kind is self._tensor and _tensors.is_plain(obj):
            if obj.requires_grad or obj.__dict__:
                return (
                    _restore_tensor,
                    (obj.detach(), obj.requires_grad),
                    obj.__dict__ or None,
                    None,
                    None,
                    _set_attributes,
                )
            return self.leaves.take_tensor(obj)
        elif isinstance(obj, self._ndarray) and _leaves.has_flat_bytes(obj.dtype):
            if kind is self._ndarray:
                return self.leaves.take_array(obj)
            if all(getattr(kind, name) is getattr(self._ndarray, name) for name in _ARRAY_PICKLING):
                return _restore_subclass, (self._ndarray.view(obj, self._ndarray), kind)
        return NotImplemented


def _restore_tensor(tensor: Any, requires_grad: bool) -> Any:
    return tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


def _restore_subclass(array: np.ndarray[Any, Any], kind: type) -> Any:
    order = "F" if array.flags.fnc else "C"
    # Built as unpickling builds it, without passing through the subclass's `__new__`.
    return type(array).__new__(kind, array.shape, array.dtype, array.base, 0, None, order)  # type: ignore[arg-type]


def pack(value: object, target: _Target | None = None) -> tuple[list[Any], list[Ref]]:
    """The parts to store, and the refs inside the value."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, buffers, target)
    pickler.dump(value)
    description = _describe(pickler.leaves.finish(), len(pickler.leaves.blobs))
    raw = [buffer.raw() for buffer in buffers]
    return [file.getvalue(), description, *pickler.leaves.blobs, *raw], pickler.refs


def _describe(manifest: _leaves.Manifest, blob_count: int) -> bytes:
    return pickle.dumps((manifest, blob_count), _PROTOCOL)


def unpack(
    parts: list[Buffer], writable: bool, expose: Callable[[Buffer, bool], Buffer] | None = None
) -> Any:
    stream, description, *rest = parts
    manifest, blob_count = pickle.loads(description)

    def blob(number: int, must_be_writable: bool) -> Buffer:
        if expose is not None:
            return expose(rest[number], writable or must_be_writable)
        return rest[number].writable() if writable or must_be_writable else rest[number]

    buffers = [blob(number, False) for number in range(blob_count, len(rest))]
    return _leaves.load(stream, manifest, blob, buffers)


def describe_array(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Checks and normalises the arguments of `Store.create`."""
    import numpy as np

    dtype = np.dtype(dtype)
    sides = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if not _leaves.has_flat_bytes(dtype):
        raise InvalidInput(f"cannot build an array of dtype {dtype} in place. Use put().")
    sides, dtype = sides + dtype.shape, dtype.base
    try:
        np.empty([min(side, 0) for side in sides], np.uint8)
    except ValueError as error:
        raise InvalidInput(f"no array can have the shape {sides}: {error}") from None
    # NumPy's own bound, which an empty side does not lift.
    if math.prod(filter(None, sides)) * dtype.itemsize >= 2**63:
        raise InvalidInput(f"no array can have the shape {sides}")
    return sides, dtype


def pack_empty_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[bytes]:
    """The parts that come before the bytes of an array that will be built in place."""
    import numpy as np

    placeholder = np.broadcast_to(np.empty((), dtype), shape)
    return pack(placeholder)[0][:2]
