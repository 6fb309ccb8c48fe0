"""polars' frames, by way of Arrow. Their own pickle is a serialised copy, which is copied again."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from ebbtide._codec.packer import LARGE_BYTES, Packer
from ebbtide._process import forks

# These come back from Arrow as they were. Categories and 128-bit integers do not.
_KEPT_DTYPES = frozenset(
    {f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)}
    | {"Float32", "Float64", "Decimal", "Boolean", "String", "Binary", "Null"}
    | {"Date", "Datetime", "Duration", "Time"}
)
_STRING_VIEW_BYTES = 16


@functools.cache
def _pyarrow() -> Any:
    try:
        with forks.loading:
            return importlib.import_module("pyarrow")
    except ImportError:
        return None


def _is_kept(dtype: Any) -> bool:
    name = dtype.base_type().__name__
    if name in ("List", "Array"):
        return _is_kept(dtype.inner)
    if name == "Struct":
        return bool(dtype.fields) and all(_is_kept(field.dtype) for field in dtype.fields)
    return name in _KEPT_DTYPES


def reduce_frame(frame: Any, packer: Packer) -> Any:
    polars = sys.modules["polars"]
    if not packer.takes_arrays or type(frame) is not polars.DataFrame:
        return NotImplemented
    is_tall = frame.estimated_size() > LARGE_BYTES * frame.width
    # The constructor would rename a column that has no name.
    if not is_tall or "" in frame.columns or polars.Object in frame.dtypes or not _pyarrow():
        return NotImplemented
    return polars.DataFrame, (frame.get_columns(),)


def reduce_series(series: Any, packer: Packer) -> Any:
    if not packer.takes_arrays or type(series) is not sys.modules["polars"].Series:
        return NotImplemented
    nbytes = series.estimated_size() + _STRING_VIEW_BYTES * len(series)
    if nbytes < LARGE_BYTES or not _is_kept(series.dtype) or not (pyarrow := _pyarrow()):
        return NotImplemented
    try:
        (array,) = pyarrow.chunked_array(series.rechunk()).chunks
    except (pyarrow.ArrowException, TypeError, ValueError):
        return NotImplemented  # One of the two is too old to hand this type over.
    # Arrow would send all that a slice was cut from.
    if array.get_total_buffer_size() > 2 * nbytes:
        return NotImplemented
    flags = series.flags
    return _series, (series.name, array, flags["SORTED_ASC"], flags["SORTED_DESC"])


def _series(name: str, array: Any, is_ascending: bool, is_descending: bool) -> Any:
    series = importlib.import_module("polars").Series(name, array)
    return series.set_sorted(descending=is_descending) if is_ascending or is_descending else series
