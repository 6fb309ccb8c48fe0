"""A job under `ebbtide run --limit 64MiB`, on a kernel that neither counts nor frees pages."""

import multiprocessing
import subprocess

import ebbtide
from patterns import is_pattern, pattern
from support import EBBTIDE, MIB, is_in_store, keeper_of, kernel_bytes


def fill(store, nbytes):
    refs = []
    try:
        while True:
            refs.append(store.put(pattern(len(refs), nbytes), timeout=0))
    except ebbtide.StoreFull:
        assert all(is_pattern(store.get(ref), seed) for seed, ref in enumerate(refs))
        return len(refs) * nbytes


def main():
    store = ebbtide.connect()
    for nbytes in [MIB, 20 * MIB, 3 * MIB]:
        assert fill(store, nbytes) >= 56 * MIB
        store.trim()
    with multiprocessing.Pool(2) as pool:
        for seed in range(40):
            batch = pool.apply(pattern, (seed, 4 * MIB))
            assert is_pattern(batch, seed) and is_in_store(batch.ctypes.data)

    # By its path, which the imitation leaves alone.
    true_bytes, stats = kernel_bytes(keeper_of(store)), store.stats()
    assert true_bytes <= 64 * MIB and abs(stats["backed_bytes"] - true_bytes) < MIB, stats
    assert (stats["is_measured"], stats["returns_memory"]) == (False, False)
    assert "unknown" in subprocess.check_output([EBBTIDE, "stats"], text=True)
    assert "may be larger" in subprocess.check_output([EBBTIDE, "explain"], text=True)
    print("checked")


if __name__ == "__main__":
    main()
