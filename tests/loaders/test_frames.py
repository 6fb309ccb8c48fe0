"""Data frames through `put`."""

import pytest

from support import MIB, is_in_store, need_modules


def addresses(array):
    return [buffer.address for buffer in array.buffers() if buffer and buffer.size >= 65536]


def test_get_copies_no_buffer_of_a_pandas_frame(store):
    need_modules("pandas", "pyarrow")
    import pandas as pd

    text = pd.array([f"row {n}" for n in range(50_000)], "string[pyarrow]")
    frame = pd.DataFrame({"x": range(50_000), "text": text})
    got = store.get(store.put(frame))
    assert got.equals(frame) and is_in_store(got["x"].to_numpy().ctypes.data)
    assert list(map(is_in_store, addresses(got["text"].array._pa_array.chunk(0)))) == [True] * 2


@pytest.mark.parametrize("writable", [False, True])
def test_get_copies_no_buffer_of_a_polars_frame(store, writable):
    need_modules("polars", "pyarrow")
    import polars as pl
    import pyarrow as pa

    n = pl.int_range(100_000, eager=True)
    frame = pl.select(n=n, text=pl.format("a row of text, number {}", n))
    ref = store.put(frame)
    got = store.get(ref, writable=writable)
    for column in got:
        assert set(map(is_in_store, addresses(pa.chunked_array(column).chunk(0)))) == {True}
    got[0, "n"] = -1
    assert store.get(ref).equals(frame) and not got.equals(frame)


def test_a_slice_of_a_polars_frame_is_stored_without_the_rest(store):
    need_modules("polars", "pyarrow")
    import polars as pl

    part = pl.select(text=pl.format("a row of text, number {}", pl.int_range(10**6)))[:10_000]
    ref = store.put(part)
    assert store.get(ref).equals(part) and store.stats()["live_bytes"] < MIB
