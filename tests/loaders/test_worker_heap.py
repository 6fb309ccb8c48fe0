"""A worker keeps the heap that it churns, and gives it back when it rests."""

import json
import platform
import sys

import pytest

from support import EBBTIDE, MIB, ROOT, need, run, script

PROGRAM = """
    import concurrent.futures, ctypes, json, multiprocessing, os, resource, statistics, sys
    import numpy as np, support

    def samples():
        return [np.ones(60_000) for _ in range(160)]

    lasting = concurrent.futures.ThreadPoolExecutor(1)

    def batch():
        if sys.argv[1] == "thread":
            with concurrent.futures.ThreadPoolExecutor(1) as threads:
                made = threads.submit(samples).result()
        elif sys.argv[1] == "lasting thread":
            made = lasting.submit(samples).result()
        else:
            made = samples()
        return np.stack(made[:80]), os.getpid(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    def heap_bytes(pid):
        status = dict(line.split(":") for line in open(f"/proc/{pid}/status"))
        return int(status["RssAnon"].split()[0]) * 1024

    PR_SET_THP_DISABLE = 41  # So that one fault is one small page.
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        at_start = heap_bytes(pool.apply(os.getpid))
        _, pids, faults = zip(*((None, *pool.apply(batch)[1:]) for _ in range(12)))
        busy = heap_bytes(pids[0]) - at_start
        support.eventually(lambda: heap_bytes(pids[0]) - at_start < 8 << 20, int(sys.argv[2]))
        # A batch may need a new block, if the parent is slow to drop the last one.
        usual = statistics.median_high(np.diff(faults[-7:]).tolist())
        print(json.dumps([usual, busy, heap_bytes(pids[0]) - at_start]))
    """


def measure(directory, where, rest_seconds, **environment):
    need(platform.libc_ver()[0] == "glibc", "glibc")
    command = [EBBTIDE, "run", sys.executable, script(directory, PROGRAM), where, rest_seconds]
    return json.loads(run(command, env={"PYTHONPATH": str(ROOT / "tests"), **environment}).stdout)


@pytest.mark.parametrize("where", ["main", "thread", "lasting thread"])
def test_the_heap_fits_the_churn_and_then_goes_back(tmp_path, where):
    faults_per_batch, busy_bytes, resting_bytes = measure(tmp_path, where, 15)
    assert faults_per_batch < 500
    assert 70 * MIB < busy_bytes < 200 * MIB
    assert resting_bytes < 8 * MIB


@pytest.mark.parametrize(
    "setting", [{"MALLOC_TRIM_THRESHOLD_": "131072"}, {"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}]
)
def test_a_users_own_malloc_settings_are_left_alone(tmp_path, setting):
    faults_per_batch, _, _ = measure(tmp_path, "main", 0, **setting)
    assert faults_per_batch > 5000
