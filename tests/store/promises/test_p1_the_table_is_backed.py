"""P1: nobody touches a page of the table that the kernel has not agreed to back."""

import os
import pickle
import signal
from pathlib import Path

import pytest

import ebbtide
from support import PATIENCE, keeper_of, serving, started, strace

FIRST_BANK = 16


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


def test_a_refused_page_of_hold_words_is_an_error(tmp_path, fork):
    def wait(socket):
        _store = ebbtide.connect(socket)
        yield

    def read(socket):
        store = ebbtide.connect(socket)
        yield
        with pytest.raises(ebbtide.StoreFull, match="refused to back a page"):
            store.get("late")
        yield
        assert store.get("late") == b"x"

    def write(socket):
        store = ebbtide.connect(socket)
        _refs = [store.put(b"x") for _ in range(2000)]
        store.put(b"x", name="late")
        yield

    with serving(socket := tmp_path / "store.sock"):
        for _ in range(FIRST_BANK):
            fork(wait, socket).step()
        fork(write, socket).step()
        (reader := fork(read, socket)).step()
        refusing = [
            *strace("-o", os.devnull, "--inject=futex:error=EFAULT:when=1"),
            "-p",
            reader.pid,
        ]
        refusing.remove("-qq")
        with started(refusing) as tracer:
            assert "attached" in tracer.stderr.readline()
            reader.step()
            tracer.send_signal(signal.SIGINT)
            tracer.wait(PATIENCE)
        reader.finish()
