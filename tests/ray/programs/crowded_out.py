"""Something else takes the room in /dev/shm that Ray has given back."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import ray
from local_node import MIB, raylet, start, wait_to_hold


def fill_all_but(free_bytes):
    with open("/dev/shm/neighbour", "w") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage("/dev/shm").free - free_bytes)


def is_stored(mib):
    with contextlib.suppress(ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError):
        assert ray.get(ray.put(np.ones(mib * MIB, "u1"))).all()
        return True
    return False


def stand_down_with_no_room():
    """The thread that punches is refused, and ends."""
    doomed = ray.put(np.ones(4 * MIB, "u1"))
    wait_to_hold(13 * MIB)
    fill_all_but(0)
    threads = Path(f"/proc/{raylet().pid}/task").iterdir()
    [sweeper] = [path for path in threads if (path / "comm").read_text() == "ebbtide-sweep\n"]
    refusal = ["-e", "trace=fallocate", "-e", "inject=fallocate:error=EIO:when=1"]
    with subprocess.Popen(["strace", "-o", os.devnull, *refusal, "-p", sweeper.name]) as strace:
        while "TracerPid:\t0" in (sweeper / "status").read_text():
            time.sleep(0.05)
        del doomed
        strace.wait(60)


os.environ["RAY_oom_grace_period_s"] = "1"  # noqa: SIM112
start(128)
first = raylet()
kept = ray.get(ray.put(np.arange(MIB)))
assert is_stored(80)
# First only the pages that no object has had yet are short. With no room at all, even the
# allocator's own write past the object finds no page.
for free_bytes, mib in [(90 * MIB, 110), (0, 40), (4 * MIB, 40)]:
    wait_to_hold(9 * MIB)
    fill_all_but(free_bytes)
    assert not is_stored(mib)
    os.remove("/dev/shm/neighbour")
    assert is_stored(40) and is_stored(60)
stand_down_with_no_room()
assert not is_stored(40)
os.remove("/dev/shm/neighbour")
assert is_stored(40) and is_stored(60)
assert np.array_equal(kept, np.arange(MIB)) and raylet() == first
print("right")
