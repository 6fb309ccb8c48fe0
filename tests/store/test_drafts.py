"""Building an array in place."""

import numpy as np
import pytest

import ebbtide
from support import is_in_store


@pytest.mark.parametrize("shape", [(), 5, (0, 3), [64, 3, 32, 32], np.array([2, 3])], ids=str)
@pytest.mark.parametrize("dtype", ["float32", None, ">i2", "M8[s]", "i4,f8", "(2,)u1", "U3"])
def test_what_is_built_is_what_is_fetched(store, shape, dtype):
    wanted = np.ones(shape, dtype)
    draft = store.create(shape, dtype)
    draft.array[...] = wanted
    got = store.get(draft.seal())
    assert (got.dtype, got.shape, got.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())
    assert not got.flags.writeable and (got.ctypes.data % 64 == 0 or not got.size)


def test_the_array_is_in_the_store_and_takes_augmented_assignment(store):
    draft = store.create(3, "int64")
    assert is_in_store(draft.array.ctypes.data)
    draft.array[:] = 1
    draft.array += 1
    draft.seal(name="built")
    assert store.get("built").tolist() == [2, 2, 2]


@pytest.mark.parametrize("alias", [lambda a: a, lambda a: a[1:].view("u1"), memoryview, iter])
def test_sealing_is_refused_while_anything_could_still_write(store, alias):
    draft = store.create(8)
    kept = alias(draft.array)
    with pytest.raises(BufferError, match="still refers"):
        draft.seal()
    del kept
    draft.seal()


def test_a_sealed_draft_is_finished(store):
    draft = store.create(8)
    ref = draft.seal()
    for use in [draft.seal, lambda: draft.array]:
        with pytest.raises(ebbtide.InvalidInput, match="already sealed"):
            use()
    del ref
    assert store.stats()["objects"] == 0


def test_a_bad_name_leaves_the_draft_unsealed(store):
    draft = store.create(8)
    with pytest.raises(ebbtide.InvalidInput):
        draft.seal(name="")
    draft.seal(name="good")


def test_an_abandoned_draft_is_freed_with_its_last_array(store):
    array = store.create(1000).array
    assert store.stats()["objects"] == 1
    del array
    assert store.stats()["objects"] == 0


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [
        (-1, "u1", ebbtide.InvalidInput),
        ((1,) * 100, "u1", ebbtide.InvalidInput),
        (2**70, "u1", ebbtide.InvalidInput),
        ((0, 2**62, 2**62), "u1", ebbtide.InvalidInput),
        (3, object, ebbtide.InvalidInput),
        (2.5, "u1", TypeError),
        ("1GiB", "u1", TypeError),
        (3, "floaty", TypeError),
        (2**40, "f4", ebbtide.StoreFull),
        (2**40, ">f4", ebbtide.StoreFull),
        (2**63 - 1, "u1", ebbtide.StoreFull),
        ((2**40, 2**40), "f4", ebbtide.InvalidInput),
        ((2**40, 2**40), ">f4", ebbtide.InvalidInput),
    ],
    ids=lambda value: str(value)[:20],
)
def test_impossible_arrays_are_refused(store, shape, dtype, error):
    with pytest.raises(error):
        store.create(shape, dtype)
    assert store.stats()["objects"] == 0
