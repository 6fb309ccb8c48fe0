"""The one table of reducers, and how any pickler comes to use it."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any

from ebbtide._codec import arrays, memoryviews, pandas, pictures, polars, storages, tensors
from ebbtide._codec.packer import Packer, Reducer

# By a class's module and name, so that nothing is imported. Subclasses are included.
REDUCERS: dict[str, Reducer] = {
    "builtins.memoryview": memoryviews.reduce_memoryview,
    "ebbtide.Ref": lambda ref, packer: packer.reduce_ref(ref),
    "numpy.ndarray": arrays.reduce_array,
    "numpy.ma.MaskedArray": arrays.reduce_masked,
    "numpy.ma.core.MaskedArray": arrays.reduce_masked,
    "pandas.arrays.ArrowExtensionArray": pandas.reduce_column,
    "pandas.core.arrays.arrow.array.ArrowExtensionArray": pandas.reduce_column,
    "PIL.Image.Image": pictures.reduce_image,
    "polars.dataframe.frame.DataFrame": polars.reduce_frame,
    "polars.series.series.Series": polars.reduce_series,
    "torch.Tensor": tensors.reduce_tensor,
    "torch.storage.TypedStorage": storages.reduce_typed,
    "torch.storage.UntypedStorage": storages.reduce_untyped,
}

PROTOCOL = 5
_MOST_KNOWN_TYPES = 4096


class _ByType(dict[type, Reducer | None]):
    def __missing__(self, kind: type) -> Reducer | None:
        # Or classes that a program keeps making would stay alive.
        if len(self) >= _MOST_KNOWN_TYPES:
            self.clear()
        names = (f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)
        reducer = self[kind] = next(filter(None, map(REDUCERS.get, names)), None)
        return reducer


_by_type = _ByType()


class Chunks(list[Any]):
    """A file to pickle into. Large bytes and strings are written as they are, and so not copied."""

    write = list.append


@functools.cache
def with_table(base: type) -> Any:
    """A subclass of a pickler that looks in the table first. Set its `packer` before it dumps."""
    stock = getattr(base, "reducer_override", None)

    def reducer_override(self: Any, value: Any) -> Any:
        reducer = _by_type[type(value)]
        reduced = NotImplemented if reducer is None else self.packer.reduce(value, reducer)
        return stock(self, value) if stock and reduced is NotImplemented else reduced

    return type(base.__name__, (base,), {"reducer_override": reducer_override})


Pickler = with_table(pickle.Pickler)


def split(value: object, packer: Packer, make_pickler: Callable[..., Any] = Pickler) -> list[Any]:
    """The parts of `value`. The first is its pickle: bytes, or a list of pieces if it is long."""
    chunks = Chunks()
    pickler = make_pickler(chunks, PROTOCOL, buffer_callback=packer.on_buffer)
    pickler.packer = packer
    pickler.dump(value)
    parts, packer.parts = packer.parts, []
    if packer.storages:
        parts = [part.settle(packer) if type(part) is storages.Use else part for part in parts]
    parts[0] = chunks[0] if len(chunks) == 1 and type(chunks[0]) is bytes else chunks
    return parts
