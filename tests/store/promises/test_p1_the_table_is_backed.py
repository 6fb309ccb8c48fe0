"""P1: nobody touches a page of the table that the kernel has not agreed to back."""

import os
import pickle
from pathlib import Path

import pytest

import ebbtide
from support import keeper_of, serving


def table_bytes(store):
    for link in Path(f"/proc/{keeper_of(store)}/fd").iterdir():
        if os.readlink(link).startswith("/memfd:ebbtide-table"):
            return link.stat().st_blocks * 512


def test_stale_ids_leave_punched_pages_alone(tmp_path):
    with serving(socket := tmp_path / "store.sock"):
        store = ebbtide.connect(socket)
        stale = [pickle.dumps(ref) for ref in [store.put(b"x") for _ in range(2000)]]
        store.trim()
        store.trim()
        before = table_bytes(store)
        for each in stale[-1000:]:
            with pytest.raises(ebbtide.ObjectGone):
                pickle.loads(each)
        assert table_bytes(store) <= before < 64 * 1000
