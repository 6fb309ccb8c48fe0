"""P3: the keeper's records of objects go when the objects do."""

import re
from pathlib import Path

import pytest

import ebbtide
from support import EBBTIDE, KIB, MIB, PATIENCE, eventually, started


def nest(store):
    held = [store.put([store.put(b"x" * 100) for _ in range(200_000)])]
    return held.clear


def name(store):
    names = [f"{number:01000}" for number in range(20_000)]
    for each in names:
        store.put(b"x", name=each)
    return lambda: [store.delete(each) for each in names]


@pytest.mark.parametrize(("fill", "is_tenant"), [(nest, False), (name, True)])
def test_the_heap_shrinks_behind_an_object_that_stays(tmp_path, fill, is_tenant):
    socket, config = tmp_path / "store.sock", tmp_path / "node.toml"
    config.write_text(f'limit = "1GiB"\n[tenants.a]\nsocket = "{socket}"\n')
    options = ["--config", config] if is_tenant else ["--socket", socket]
    with started([EBBTIDE, "serve", *options]) as server:
        assert "serving at" in server.stderr.readline()

        def heap_bytes():
            status = Path(f"/proc/{server.pid}/status").read_text()
            return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * KIB

        store = ebbtide.connect(socket)
        before = heap_bytes()
        drop = fill(store)
        store.put(b"x", name="last" * 200)
        assert heap_bytes() > before + 16 * MIB
        drop()
        assert eventually(lambda: heap_bytes() < before + 4 * MIB, PATIENCE / 2), heap_bytes()
