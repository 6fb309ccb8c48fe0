"""`StoreFull` says which limit was hit, and who holds the memory."""

import os
import pickle

import pytest

import ebbtide
from support import EBBTIDE, MIB, started


def test_it_has_its_figures_as_attributes_also_in_another_process():
    with ebbtide.connect(limit="16MiB") as store, pytest.raises(ebbtide.StoreFull) as caught:
        _ref = store.put(bytes(8 * MIB))
        store.put(bytes(4 * MIB), name="named")
        store.put(bytes(6 * MIB), timeout=0)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.args == (str(caught.value),) and str(error).startswith("cannot place 6 MiB")
    assert (error.limit, error.limit_size) == ("store", 16 * MIB)
    assert error.wanted_bytes // MIB == 6 and error.room_bytes < 4 * MIB
    holders = [(each.kind, each.pid, each.bytes // MIB, each.objects) for each in error.holders]
    assert holders == [("process", os.getpid(), 8, 1), ("stored", None, 4, 1)]


def test_a_tenant_that_holds_nothing_hears_that_others_do(tmp_path):
    tenants = [f'[tenants.{name}]\nsocket = "{tmp_path / name}"' for name in "ab"]
    (config := tmp_path / "node.toml").write_text("\n".join(['limit = "32MiB"', *tenants]))
    with started([EBBTIDE, "serve", "--config", config]) as server:
        assert "serving at" in server.stderr.readline()
        _ref = ebbtide.connect(tmp_path / "a").put(bytes(28 * MIB))
        with pytest.raises(ebbtide.StoreFull, match="Other tenants hold 28") as caught:
            ebbtide.connect(tmp_path / "b").put(bytes(8 * MIB), timeout=0)
    assert caught.value.limit == "pool" and "Drop references" not in str(caught.value)
