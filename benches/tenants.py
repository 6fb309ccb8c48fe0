"""Tenants side by side, and what tenancy costs."""

import contextlib
import multiprocessing
import multiprocessing.synchronize
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ebbtide
from harness import KIB, MIB, heading, row, seconds_per_call, size_text, time_text

CONFIG = """
limit = "512MiB"
tenants.paced = { socket = "paced", reserve = "128MiB" }
tenants.greedy = { socket = "greedy", reserve = "64MiB" }
"""
STEPS = 200
# Sleeping, since on a small machine two busy pipelines would measure the scheduler.
STEP_SECONDS = 0.005


@contextlib.contextmanager
def serving(directory: str, *options: str) -> Iterator[None]:
    command = [str(Path(sys.executable).with_name("ebbtide")), "serve", *options]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE) as server:
        assert server.stderr and b"serving" in server.stderr.readline()
        try:
            yield
        finally:
            server.terminate()


def overrun(socket: str, is_full: multiprocessing.synchronize.Event) -> None:
    """Takes all that it can and asks for more, and keeps replacing what it has."""
    store, batch, refs = ebbtide.connect(socket), np.ones(8 * MIB, np.uint8), []
    while True:
        try:
            refs.append(store.put(batch, timeout=0))
        except ebbtide.StoreFull:
            is_full.set()
            del refs[:1]


def paced(store: ebbtide.Store) -> tuple[float, int]:
    """Seconds and failures, for a pipeline that starts cold and keeps 96 MiB in flight."""
    store.trim()
    batch, window, failures = np.ones(4 * MIB, np.uint8), [], 0
    started = time.perf_counter()
    for _ in range(STEPS):
        try:
            window.append(store.get(store.put(batch, timeout=0)))
        except ebbtide.StoreFull:
            failures += 1
        del window[:-24]
        time.sleep(STEP_SECONDS)
    return time.perf_counter() - started, failures


def neighbours(directory: str) -> None:
    store, spawn = ebbtide.connect(f"{directory}/paced"), multiprocessing.get_context("spawn")
    solo, beside = [], []
    paced(store)
    for _ in range(5):
        solo.append(paced(store))
        is_full = spawn.Event()
        greedy = spawn.Process(target=overrun, args=(f"{directory}/greedy", is_full))
        greedy.start()
        assert is_full.wait(60)
        beside.append(paced(store))
        assert greedy.is_alive()
        greedy.kill()
        greedy.join()
        ebbtide.connect(f"{directory}/greedy").trim()
    alone, together = (statistics.median(run[0] for run in runs) for runs in [solo, beside])
    measure = "A paced tenant beside one that overruns"
    row(measure, time_text(together), f"alone: {time_text(alone)}", together / alone, "<= 1.05")
    failures = sum(run[1] for run in beside)
    row("Its `StoreFull` errors", f"{failures} in {STEPS * len(beside)}", "", failures, "<= 0")


def fast_path(directory: str) -> None:
    stores = [ebbtide.connect(f"{directory}/{name}") for name in ["paced", "plain"]]
    for nbytes in [4 * KIB, 128 * KIB]:
        array = np.ones(nbytes, np.uint8)
        calls = [lambda store=store, array=array: store.get(store.put(array)) for store in stores]
        tenant, plain = seconds_per_call(*calls, rounds=25)
        peer = f"no tenants: {time_text(plain)}"
        row(f"Put and get, {size_text(nbytes)}", time_text(tenant), peer, tenant / plain, "<= 1.03")


def tenants() -> None:
    heading("Tenants", "Times as long")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "node.toml").write_text(CONFIG)
        with serving(directory, "--config=node.toml"), serving(directory, "--socket=plain"):
            neighbours(directory)
            fast_path(directory)
