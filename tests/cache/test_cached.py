"""What `ebbtide.cached` gives, and what it takes for the same question."""

import collections
import copy
import dataclasses
import enum
import functools
import os
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import Samples, epoch

import ebbtide
from support import KIB, MIB, is_in_store, python

Point = collections.namedtuple("Point", "x y")
Mode = enum.IntEnum("Mode", "FAST EXACT")


@dataclasses.dataclass
class Box:
    content: object


@pytest.fixture
def cached(store):
    return functools.partial(ebbtide.cached, store=store)


@pytest.mark.parametrize(
    "count, nbytes", [(12_000, 8), (300, 5 * KIB), (100, 200 * KIB), (10, 3 * MIB)]
)
def test_each_sample_is_loaded_once_and_takes_about_its_size(cached, store, count, nbytes):
    source = Samples(count, nbytes)
    samples = cached(source, verify=False)
    assert [epoch(samples, seed) for seed in range(2)] == [0, count]
    assert set(source.loads.values()) == {1}
    hits, misses, entries, cached_bytes = samples.cache_info()
    assert (hits, misses, entries) == (count, count, count)
    assert count * nbytes < cached_bytes < 1.15 * count * (nbytes + 400)
    assert store.stats()["cached_bytes"] == cached_bytes
    samples.cache_clear()
    assert samples.cache_info() == (0, 0, 0, 0)
    assert (epoch(samples), store.stats()["cache_hits"]) == (0, count)


def test_arguments_that_are_equal_but_differ_in_type_or_place_are_other_keys(cached):
    describe = cached(lambda *arguments, **keywords: repr((arguments, sorted(keywords.items()))))
    values = [1, 1.0, True, 1 + 0j, "1", b"1", Path("1"), Mode.FAST, np.int64(1), np.uint8(1)]
    values += [0.0, -0.0, None, (1, 2), [1, 2], Point(1, 2), {1: 2}, {1, 2}, (1.0, 2), Box(1)]
    values += [Box(True), range(2), slice(2), 10**100, "\udcff", "a\0b", "x" * 10_000, ""]
    calls = [((value,), {}) for value in values] + [((1, 2), {}), ((1,), {"b": 2}), ((), {})]
    for arguments, keywords in calls * 2:
        assert describe(*arguments, **keywords) == describe.__wrapped__(*arguments, **keywords)
    assert describe.cache_info()[:3] == (len(calls),) * 3
    assert describe(a=1, self=2) == describe(self=2, a=1)
    assert describe.cache_info().entries == len(calls) + 1


@pytest.mark.parametrize("argument", [object(), np.zeros(2), [print], Box(threading.Lock())])
def test_an_argument_that_is_no_plain_value_is_refused(cached, argument):
    with pytest.raises(ebbtide.InvalidInput, match="cannot be keyed by a value of type"):
        cached(repr)(argument)


@pytest.mark.parametrize("spell", [str, Path, os.fsencode, lambda path: {"image": [path]}])
def test_a_file_that_has_changed_is_loaded_again(cached, tmp_path, spell):
    path = tmp_path / "café 1.txt"
    read = cached(lambda _: path.read_text(), verify=False)
    for text, mtime_ns in [("one", 1), ("two", 2), ("three", 2)]:
        path.write_text(text)
        os.utime(path, ns=(0, mtime_ns))
        assert read(spell(path)) == read(spell(path)) == text
    assert read.cache_info()[:2] == (3, 3)


def test_a_relative_path_is_of_its_folder(cached, tmp_path, monkeypatch):
    read = cached(Path.read_text, verify=False)
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        Path("file").write_text(name)
        os.utime("file", ns=(0, 0))
        assert read(Path("file")) == name


plain_values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def test_any_plain_value_is_a_key_and_a_result(cached):
    same = cached(lambda value: value)

    @settings(max_examples=150, deadline=None, database=None)
    @given(plain_values)
    def check(value):
        assert repr(same(value)) == repr(same(value)) == repr(value)

    check()


@pytest.mark.parametrize("nbytes", [64, 100 * KIB, 3 * MIB])
def test_changing_a_sample_in_place_never_changes_the_cache(cached, nbytes):
    def spoil(sample):
        sample += 1
        return sample

    plain, spoilt = cached(Samples(4, nbytes)), cached(Samples(4, nbytes), transform=spoil)
    for _ in range(3):
        assert (spoil(plain[2]) == 3).all() and (spoilt[2] == 3).all()


def test_a_large_sample_is_mapped_only_for_a_transform_that_lets_go_of_it(cached, store):
    def look(sample):
        places.append(is_in_store(sample.ctypes.data))
        return sample[:8] if keeps else sample[:8].copy()

    samples = cached(Samples(1, 4 * MIB), transform=look)
    for keeps, expected in [(False, [False, True, True]), (True, [True, False, False])]:  # noqa: B007
        places = []
        patches = [samples[0] for _ in range(3)]
        assert places == expected
    samples.cache_clear()
    store.trim()
    assert all((patch == 0).all() for patch in patches)


def test_an_exception_passes_through_and_is_not_cached(cached):
    outcomes = iter([OSError("not yet"), "there"])

    def load():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    load = cached(load, verify=False)
    with pytest.raises(OSError, match="not yet") as raised:
        load()
    assert raised.value.__context__ is None
    assert load() == load() == "there"


@pytest.mark.parametrize("make", [lambda _: threading.Lock(), lambda store: [store.put(1)]])
def test_a_value_that_no_entry_can_hold_is_loaded_each_time_with_one_warning(cached, store, make):
    load = cached(lambda _: make(store))
    with pytest.warns(RuntimeWarning, match="cannot be cached") as warned:
        assert all(load(n % 2) for n in range(4))
    assert (len(warned), load.cache_info().entries) == (1, 0)


@pytest.mark.parametrize(
    "vary, way",
    [
        (lambda n: {"image": np.full(9, n), "label": 1}, r"sample\['image'\] when"),
        (lambda n: (np.arange(9.0) + n / 100, 1), r"sample\[0\] when"),
        (lambda n: Box([n]), "sample.* when"),
        (lambda n: np.array([(n, 0.5)], "i4,f4"), r"sample\['f0'\] when"),
        (lambda n: [0] * n, "sample when"),
    ],
)
def test_random_augmentation_inside_the_cache_is_an_error(cached, vary, way):
    counts = iter(range(100))
    for options, advice in [({}, "transform="), ({"name": "scans"}, "'scans', change name=")]:
        load = cached(lambda: vary(next(counts)), **options)
        load()
        with pytest.raises(ebbtide.InvalidInput, match=f"{way}.*{advice}"):
            load()
    unchecked = cached(lambda: vary(next(counts)), verify=False)
    assert repr(unchecked()) == repr(unchecked())


def test_a_small_share_of_later_hits_is_checked(cached):
    source = Samples(1, 8)
    samples = cached(source)
    assert all(samples[0] == 0 for _ in range(2_000))
    assert 10 <= source.loads[0] <= 40
    source.nbytes = 16
    with pytest.raises(ebbtide.InvalidInput):
        for _ in range(300):
            samples[0]


def test_a_slow_source_is_checked_less_often(cached):
    loads = []
    slow = cached(lambda: loads.append(time.sleep(0.2)))
    for _ in range(1_000):
        slow()
    assert len(loads) == 1 + 3


def test_values_that_only_pickle_differently_pass_the_check(cached):
    def load():
        loop = Box([{*random.sample(range(0, 800, 8), 100)}, np.array([np.nan]), float("nan")])
        loop.content += [loop, np.float32(1) + random.choice([0, 1e-7]), np.array([Box(1)]), print]
        return loop

    load = cached(load)
    assert all(load().content[5][0] == Box(1) for _ in range(9))


def test_nothing_is_shared_without_a_name(cached):
    first, second = cached(Samples(2)), cached(Samples(2))
    sharer = pickle.loads(pickle.dumps(first))
    epoch(first)
    assert [*map(epoch, [second, copy.deepcopy(first), copy.copy(first), sharer])] == [0, 0, 0, 2]
    named = [cached(Samples(2), name=name) for name in ["a", "b", "a"]]
    assert [*map(epoch, named)] == [0, 0, 2]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_for_validation_is_changed_apart_from_its_original(cached, duplicate):
    training = cached(Samples(2, 8), transform=np.negative)
    validation = duplicate(training)
    validation.transform, validation.nbytes = np.positive, 16
    assert (training.transform, validation.transform) == (np.negative, np.positive)
    for _ in range(2):
        assert (training[1].tolist(), validation[1].tolist()) == ([-1], [1, 1])


def test_one_of_two_transforms_cannot_be_set(cached):
    source = Samples(2)
    source.transform = np.abs
    both = cached(source, transform=np.negative)
    with pytest.raises(ebbtide.InvalidInput, match="ambiguous"):
        both.transform = np.positive
    assert both.transform is np.abs and both[1][0] == -1


class Rich(Samples):
    classes = ("cat", "dog")

    def __getitems__(self, indices):
        raise AssertionError

    _getitems = get = __getitems__

    def describe(self):
        return f"{self.count} samples"

    def shuffle(self):
        return Rich(self.count)

    def __repr__(self):
        return "Rich()"


def test_attributes_pass_through_but_samples_come_by_index_alone(cached):
    source = Rich(3, 8)
    samples = cached(source, transform=lambda sample: -int(sample[0]))
    assert (len(samples), samples.classes, repr(samples)) == (
        3,
        Rich.classes,
        "ebbtide.cached(Rich())",
    )
    assert pickle.loads(pickle.dumps(samples.describe))() == "3 samples"
    assert not any(hasattr(samples, name) for name in ["__getitems__", "_getitems", "get", "nope"])
    assert [*samples] == [samples[np.int32(n)] for n in range(3)] == [0, -1, -2]
    assert samples.cache_info()[:2] == (3, 3)
    for go_around in [samples.shuffle, lambda: samples[:2]]:
        with pytest.raises(ebbtide.InvalidInput, match="cach"):
            go_around()
    samples.count = 2
    assert len(source) == 2


@pytest.mark.parametrize(
    "source, options, cause",
    [
        (3, {}, "source of type int"),
        (iter([]), {}, "source of type list_iterator"),
        (lambda: (yield), {}, "returns a sample"),
        (abs, {"transform": "flip"}, "transform must be callable"),
        (abs, {"name": ""}, "name must be text"),
        (abs, {"name": 3}, "name must be text"),
        (abs, {"limit": "lots"}, "lots"),
        (abs, {"limit": -1}, "-1"),
        (abs, {"limit": 0.5}, "not a size"),
        (abs, {"store": "/run/store.sock"}, "store must be"),
    ],
)
def test_bad_arguments_are_named(source, options, cause):
    with pytest.raises(ebbtide.InvalidInput, match=cause):
        ebbtide.cached(source, **options)


def test_threads_share_it_while_it_is_cleared(cached):
    samples = cached(Samples(200, 20 * KIB))

    def work(seed):
        epoch(samples, seed)
        samples.cache_clear()

    with ThreadPoolExecutor(4) as threads:
        assert len([*threads.map(work, range(16))]) == 16
    epoch(samples)
    assert epoch(samples) == 200


def test_with_no_store_it_calls_the_source_and_warns_once(tmp_path):
    program = "import ebbtide; f = ebbtide.cached(abs); print(f(-1), f(-1), *f.cache_info())"
    result = python(program, env={"EBBTIDE_SOCKET": str(tmp_path / "none.sock")})
    assert result.stdout == "1 1 0 0 0 0\n"
    assert result.stderr.count("with no cache: no store at") == 1


def test_with_no_store_only_a_named_cache_fails_to_be_cleared(tmp_path):
    program = """
        import ebbtide, pytest
        ebbtide.cached(abs).cache_clear()
        with pytest.raises(ebbtide.StoreGone, match="no store at") as raised:
            ebbtide.cached(abs, name="shared").cache_clear()
        print(raised.typename)
    """
    result = python(program, env={"EBBTIDE_SOCKET": str(tmp_path / "none.sock")})
    assert result.stdout == "StoreGone\n"
