"""pandas' Arrow-backed columns. Their own pickle first copies each, to join its chunks."""

from __future__ import annotations

import copyreg
from typing import Any

from ebbtide._codec.packer import Packer

_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")
_STOCK = ("object.__reduce_ex__", "object.__reduce__", "ArrowExtensionArray.__getstate__")


def reduce_column(column: Any, packer: Packer) -> Any:
    kind, data = type(column), vars(column).get("_pa_array")
    is_stock = tuple(getattr(kind, name).__qualname__ for name in _PICKLING) == _STOCK
    if not (packer.takes_arrays and is_stock) or data is None or data.num_chunks != 1:
        return NotImplemented
    # That copy also cuts a slice loose from what it was cut from.
    if data.get_total_buffer_size() > data.nbytes + data.nbytes // 8:
        return NotImplemented
    return copyreg.__newobj__, (kind,), vars(column) | {"_pa_array": data.chunk(0)}  # type: ignore[attr-defined]
