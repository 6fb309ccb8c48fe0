"""What goes in comes out, with its arrays out of band, aligned and uncopied."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ebbtide
from support import MIB, is_in_store, need_modules

GRID = np.arange(200 * 300, dtype="float32").reshape(200, 300)
RECORD = np.dtype([("id", ">i2"), ("at", "f8", (2,)), ("tag", "S3")], align=True)

ARRAYS = {
    "plain": GRID,
    "empty": np.empty((3, 0, 2), "int16"),
    "0-d": np.array(2.5),
    "strided": GRID[::-2, 5::3],
    "broadcast": np.broadcast_to(GRID[0], (4, 300)),
    "fortran": np.asfortranarray(GRID),
    "unaligned": np.frombuffer(GRID.tobytes(), "f4", 50_000, 1),
    "big-endian": GRID.astype(">f8"),
    "big-endian fortran": np.asfortranarray(GRID.astype(">i4")),
    "record": np.array([(1, (2, 3), b"abc"), (4, (5, 6), b"")] * 3000, RECORD),
    "strided record": np.array([(1, (2, 3), b"abc"), (4, (5, 6), b"")] * 3, RECORD)[::2],
    "datetime": np.array(["2024-02-29T12:00", "1969-01-01"], "datetime64[ms]"),
    "timedelta": np.array(5, "timedelta64[10s]"),
    "text": np.array(["naïve", ""]),
    "long double": np.arange(4, dtype=np.longdouble),
    "long long": np.arange(4, dtype=np.longlong),
    "metadata": np.zeros(3, np.dtype("f4", metadata={"unit": "m"})),
    "32 dimensions": np.ones((1,) * 32),
}
IN_BAND = {
    "object": np.array([{"a": 1}, None, "x"], object),
    "record with objects": np.array([(1, "x")], [("a", "i4"), ("b", "O")]),
    "no bytes": np.zeros(3, "V0"),
    "masked": np.ma.masked_greater(GRID, 5),
}


@dataclasses.dataclass
class Batch:
    images: object
    label: str = "cat"


class Tagged(np.ndarray):
    pass


def through_the_store(store, value):
    return store.get(store.put(value))


def as_writable(store, value):
    return store.get(store.put(value), writable=True)


def through_a_queue(store, value):
    queue = ebbtide.Queue(store=store)
    queue.put(value)
    return queue.get()


ways = pytest.mark.parametrize("way", [through_the_store, as_writable, through_a_queue])


def assert_same(got, wanted):
    assert (type(got), got.dtype, got.shape) == (type(wanted), wanted.dtype, wanted.shape)
    assert got.dtype.metadata == wanted.dtype.metadata
    # Padding has no value, and NaN equals nothing.
    for field in wanted.dtype.names or []:
        assert_same(got[field], wanted[field])
    if wanted.dtype.hasobject:
        assert got.tolist() == wanted.tolist()
    elif not wanted.dtype.names:
        assert got.tobytes() == wanted.tobytes()


@ways
@pytest.mark.parametrize("kind", ARRAYS)
def test_arrays_keep_their_dtype_shape_and_order(store, way, kind):
    array = ARRAYS[kind]
    for got in [way(store, array), way(store, {"x": [Batch(array)]})["x"][0].images]:
        assert_same(got, array)
        assert got.flags.fnc == array.flags.fnc
        assert got.flags.writeable == (way is not through_the_store)
        assert got.ctypes.data % 64 == 0 or not got.size
        assert way is not through_the_store or is_in_store(got.ctypes.data) or not got.size


@ways
@pytest.mark.parametrize("kind", IN_BAND)
def test_arrays_that_are_more_than_their_bytes(store, way, kind):
    assert_same(way(store, IN_BAND[kind]), IN_BAND[kind])


@ways
def test_bfloat16(store, way):
    need_modules("ml_dtypes")
    import ml_dtypes

    for array in [GRID.astype(ml_dtypes.bfloat16), GRID.astype(ml_dtypes.bfloat16)[::2, ::3]]:
        assert_same(way(store, array), array)


@ways
@pytest.mark.parametrize("array", [GRID.view(Tagged), GRID.T.view(Tagged), GRID[::2].view(Tagged)])
def test_subclasses_keep_their_type(store, way, array):
    got = way(store, array)
    assert_same(got, array)
    assert got.flags.writeable == (way is not through_the_store)


@ways
def test_a_fetched_array_can_be_sent_on(store, way):
    for array in [GRID, GRID.view(Tagged), np.rec.array(ARRAYS["record"])]:
        got = way(store, through_the_store(store, array))
        assert_same(got, array)
        assert got.flags.writeable == (way is not through_the_store)


@ways
@settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck), max_examples=60)
@given(st.data())
def test_any_slice_of_any_array(store, way, data):
    dtypes = arrays.scalar_dtypes() | arrays.array_dtypes() | arrays.byte_string_dtypes()
    array = data.draw(arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0)))
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    array = array[(*(data.draw(st.slices(side)) for side in array.shape), ...)]
    assert_same(way(store, array), array)


@ways
@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**80, "text", b"", b"bytes", bytes(MIB), bytearray(b"mutable"), "x" * MIB),
        *(np.float32(1.5), np.bytes_(b"subclass"), Batch(3), collections.Counter("aab"), len),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values(store, way, value):
    got = way(store, value)
    assert (type(got), got) == (type(value), value)


@ways
def test_shared_and_circular_references_survive(store, way):
    value = [GRID, GRID]
    value.append(value)
    got = way(store, value)
    assert got[0] is got[1] and got[2] is got


def test_an_array_is_stored_once_and_fetched_without_a_copy(store):
    ref = store.put(Batch([GRID, GRID]))
    assert store.stats()["live_bytes"] < 1.1 * GRID.nbytes
    assert store.get(ref).images[0].ctypes.data == store.get(ref).images[1].ctypes.data


def test_the_source_may_change_once_put_has_returned(store):
    source = np.ones(MIB)
    refs = store.put(source), store.put([source])
    source[:] = 0
    assert store.get(refs[0]).all() and store.get(refs[1])[0].all()


def test_a_classs_own_buffers_are_out_of_band(store):
    got = through_the_store(store, [pickle.PickleBuffer(bytearray(b"raw" * 1000))])[0]
    assert bytes(got) == b"raw" * 1000 and is_in_store(np.frombuffer(got, "u1").ctypes.data)


@ways
@pytest.mark.parametrize(
    "view",
    [
        memoryview(b""),
        memoryview(b"abc" * MIB),
        memoryview(np.arange(60_000, dtype="f4").reshape(300, 200)),
        memoryview(bytearray(b"abcdef" * 100))[::2],
    ],
)
def test_memoryviews(store, way, view):
    got = way(store, {"view": view})["view"]
    assert (type(got), got.format, got.shape) == (memoryview, view.format, view.shape)
    assert got == view


def test_a_memoryview_is_fetched_without_a_copy_or_refused_by_its_format(store):
    got = through_the_store(store, memoryview(bytes(MIB)))
    assert got.readonly and is_in_store(np.frombuffer(got, "u1").ctypes.data)
    with pytest.raises(TypeError, match=r"memoryview of format '>f'"):
        store.put(memoryview(np.ones(3, ">f4")))


def test_arrow_buffers_are_out_of_band_and_aligned(store):
    need_modules("pyarrow")
    import pyarrow as pa

    table = pa.table({"n": range(10_001), "text": ["a", None, "ccc"] * 3333 + ["d", "e"]})
    got = through_the_store(store, Batch(table)).images
    assert got.equals(table)
    for column in got.columns:
        for buffer in filter(None, column.chunk(0).buffers()):
            assert is_in_store(buffer.address) and buffer.address % 64 == 0
    assert as_writable(store, table).equals(table) and through_a_queue(store, table).equals(table)


@pytest.fixture
def torch():
    need_modules("torch")
    import torch

    return torch


@ways
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_tensors_keep_their_type_dtype_and_strides(store, way, torch):
    grid = torch.from_numpy(GRID)
    for tensor in [
        *(grid, grid.T, grid[5:7, ::2], grid[0].expand(3, -1), grid[:0], grid[1, 1], grid > 9),
        *(grid.bfloat16(), grid.cfloat().conj(), grid.clone().requires_grad_()),
        torch.nn.Parameter(grid.clone()),
    ]:
        got = way(store, Batch(tensor)).images
        assert (type(got), got.dtype, got.stride()) == (type(tensor), tensor.dtype, tensor.stride())
        assert got.requires_grad == tensor.requires_grad and torch.equal(got, tensor)
    assert torch.equal(way(store, grid.to_sparse()).to_dense(), grid)


@ways
def test_a_large_tensor_is_aligned_uncopied_and_still_shares_with_its_slices(store, way, torch):
    whole = torch.zeros(MIB)
    got, piece = way(store, (whole, whole[10:20]))
    assert is_in_store(got.data_ptr()) and got.data_ptr() % 64 == 0
    piece += 1
    assert got[10:20].all() and not whole.any()


def test_a_model_round_trips(store, torch):
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300)).eval()
    inputs = torch.ones(2, 300)
    assert torch.equal(through_the_store(store, model)(inputs), model(inputs))


def test_an_object_that_outgrows_the_cache_keeps_every_byte(store):
    noise = np.random.default_rng(0).integers(0, 256, 33 * MIB, np.uint8)
    parts = [noise[1:], noise[3:20_000], noise[65 : MIB + 2]]
    assert np.array_equal(store.get(store.put(parts[0])), parts[0])
    assert all(map(np.array_equal, store.get(store.put(parts)), parts))
