"""Runs one NumPy pipeline with and without ebbtide, and watches the memory go back."""

import multiprocessing
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np

BATCHES = 60
SHAPE = (32, 3, 224, 224)
MIB = 1 << 20


def make_batch(number: int) -> np.ndarray:
    return np.full(SHAPE, number, np.float32)


def pipeline() -> None:
    """An ordinary program, which knows nothing of ebbtide."""
    with multiprocessing.Pool(2) as pool:
        started, checksum = time.perf_counter(), 0
        for batch in pool.imap(make_batch, range(BATCHES)):
            checksum = zlib.crc32(batch.sum(axis=(1, 2, 3)), checksum)
        rate = BATCHES / (time.perf_counter() - started)
    print(f"{rate:7.1f} batches/s, checksum {checksum:08x}", flush=True)


def watch_memory() -> None:
    import ebbtide

    store, started = ebbtide.connect(), time.monotonic()
    print("\nMemory that the kernel reports for the store, after the last batch:")
    while True:
        backed_mib = store.stats()["backed_bytes"] / MIB
        print(f"  {time.monotonic() - started:3.1f} s {backed_mib:7.1f} MiB", flush=True)
        if backed_mib < 1 or time.monotonic() > started + 8:
            return
        time.sleep(0.5)


def main() -> None:
    ebbtide_run = [str(Path(sys.executable).with_name("ebbtide")), "run", "--"]
    print(f"{BATCHES} batches of {4 * np.prod(SHAPE) / MIB:.0f} MiB from a pool of 2 workers\n")
    print("python demo.py               ", end="", flush=True)
    subprocess.run([sys.executable, __file__, "pipeline"], check=True)
    print("ebbtide run -- python demo.py", end="", flush=True)
    subprocess.run([*ebbtide_run, sys.executable, __file__, "pipeline", "watch"], check=True)


if __name__ == "__main__":
    if "pipeline" not in sys.argv:
        main()
    else:
        pipeline()
        if "watch" in sys.argv:
            watch_memory()
