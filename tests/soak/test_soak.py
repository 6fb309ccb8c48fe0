"""The soak's short form, and the checks that it rests on."""

import json
import sys

import pytest

from cgroups import memory_cgroup
from soak import cargo
from soak.guards import GUARDS, MODELS, SOURCE
from support import ROOT, run


def test_a_short_soak_finds_no_wrong_byte_hang_or_leak(tmp_path):
    # Skips where the soak could not have its own.
    with memory_cgroup(None):
        pass
    options = ["--seed=1", "--kills=100", "--objects=50000", f"--directory={tmp_path}"]
    result = run([sys.executable, "-m", "soak", *options], cwd=ROOT / "tests")
    figures = json.loads(result.stdout)
    assert figures["kills"] >= 100 and figures["objects"] >= 50_000
    assert figures["messages"] and figures["seen_spilled"] and figures["refused_by_cgroup"]
    assert not list(tmp_path.iterdir())


def test_an_object_with_any_word_changed_fails_its_check():
    key = cargo.bands_between(500, 1000)[0] * cargo.KEYS_PER_BAND + 7
    array = cargo.noise(key).copy()
    cargo.check_whole(array, cargo.key_of(array), "it")
    for position in range(len(array)):
        array[position] ^= 1 << 63
        with pytest.raises(cargo.Fault, match=f"wrong bytes: 1 of .* Word {position} is"):
            cargo.check_whole(array, key, "it")
        array[position] ^= 1 << 63
    with pytest.raises(cargo.Fault, match="wrong bytes"):
        cargo.check_whole(array[:-1], key, "it")


def test_the_models_that_stand_in_for_the_soak_exist():
    for guard, model in MODELS.items():
        file, test = model.split("::")
        assert guard in GUARDS
        assert f"fn {test}(" in (SOURCE / "table" / "model" / f"{file}.rs").read_text()
