"""A local Ray node, and the kernel's figure for its store. The box has no other shared memory."""

import shutil
import time

import psutil
import ray

MIB = 1 << 20


def start(store_mib, **options):
    ray.init(
        "local",
        num_cpus=2,
        object_store_memory=store_mib * MIB,
        include_dashboard=False,
        _system_config={"free_objects_period_milliseconds": 0},
        **options,
    )


def raylet():
    ours = psutil.Process().children(recursive=True)
    # This passes over a process that exits meanwhile.
    [found] = [p for p in psutil.process_iter(["name"]) if p.info["name"] == "raylet" and p in ours]
    return found


def held_bytes():
    return shutil.disk_usage("/dev/shm").used


def wait_to_hold(most_bytes):
    deadline = time.monotonic() + 60
    while held_bytes() > most_bytes:
        assert time.monotonic() < deadline, f"{held_bytes()} bytes are held, not {most_bytes}"
        time.sleep(0.05)
