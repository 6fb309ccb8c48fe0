"""P3: a store that ends gives back all that its members cannot reach without it."""

import os
import pickle
import signal
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest

import ebbtide
from patterns import is_pattern, pattern
from support import ALLOWANCE_BYTES, EBBTIDE, MIB, PATIENCE, eventually, started

TENANT = 'limit = "1GiB"\n[tenants.{0}]\nsocket = "{1}/{0}.sock"\n'


def arenas():
    """The descriptors that this process has for arenas, by inode."""
    links = Path("/proc/self/fd").iterdir()
    return {
        link.stat().st_ino: link
        for link in links
        if link.exists() and os.readlink(link).startswith("/memfd:ebbtide-arena")
    }


@pytest.mark.parametrize("ending", ["a server stops", "a node stops", "a tenant is removed"])
def test_only_views_and_messages_stay(tmp_path, ending):
    (config := tmp_path / "node.toml").write_text(TENANT.format("a", tmp_path))
    socket = tmp_path / "a.sock"
    options = ["--socket", socket] if ending == "a server stops" else ["--config", config]
    with started([EBBTIDE, "serve", *options]) as server:
        assert "serving at" in server.stderr.readline()
        others = arenas()
        store = ebbtide.connect(socket)
        (arena,) = (link for inode, link in arenas().items() if inode not in others)
        view = store.get(store.put(pattern(1, 4 * MIB)))
        queue = ebbtide.Queue(store=store)
        queue.put(pattern(2, 4 * MIB))
        ref = store.put(pattern(3, 32 * MIB))
        store.put([store.put(pattern(4, 32 * MIB))], name="named")
        store.put(pattern(5, 32 * MIB))
        assert arena.stat().st_blocks * 512 >= 72 * MIB

        if ending == "a tenant is removed":
            config.write_text(TENANT.format("b", tmp_path))
            server.send_signal(signal.SIGUSR1)
        else:
            server.send_signal(signal.SIGTERM)
            assert server.wait(PATIENCE) == 0
        most_bytes = 8 * MIB + ALLOWANCE_BYTES
        assert eventually(lambda: arena.stat().st_blocks * 512 <= most_bytes, PATIENCE / 4)

    assert is_pattern(view, 1) and is_pattern(queue.get(timeout=0), 2)
    with pytest.raises(ebbtide.StoreGone):
        store.get(ref)
    with pytest.raises(ebbtide.StoreGone):
        store.get(pickle.loads(ForkingPickler.dumps(ref)))
