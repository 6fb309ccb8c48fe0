"""A page of the table that the kernel refuses is an error, and never a touch."""

import ctypes.util

import pytest
from pretend import pretend

import ebbtide
from support import kernel_bytes, need, serving

FIRST_BANK_MEMBERS = 16


def test_a_member_is_refused_the_page_for_its_hold(tmp_path, fork):
    need(ctypes.util.find_library("seccomp"), "libseccomp")

    def wait():
        _store = ebbtide.connect(socket)
        yield

    def write():
        store = ebbtide.connect(socket)
        _refs = [store.put(b"x") for _ in range(2000)]
        store.put(b"x", name="late")
        yield

    def read(is_refused):
        store = ebbtide.connect(socket)
        before = kernel_bytes(server.pid)
        if not is_refused:
            assert store.get("late") == b"x"
            return
        pretend("nothing left to commit")
        with pytest.raises(ebbtide.StoreFull, match="refused to back a page"):
            store.get("late")
        assert kernel_bytes(server.pid) <= before

    with serving(socket := tmp_path / "store.sock") as server:
        fork(write).step()
        for _ in range(FIRST_BANK_MEMBERS):
            fork(wait).step()
        fork(read, True).finish()
        fork(read, False).finish()
