"""Backs a draft and drops it, waiting for a line after each. An argument forbids huge pages."""

import ctypes
import ebbtide
import sys

if sys.argv[1:]:
    PR_SET_THP_DISABLE = 41
    assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0
store = ebbtide.connect()
draft = store.create(64 << 20, "uint8")
print(flush=True), input()
draft.array[:] = 7
assert (store.get(draft.seal()) == 7).all()
print(flush=True), input()
