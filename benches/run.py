"""Runs the benchmarks, or those named, and prints Markdown tables.

Each runs in a process of its own, with no network but loopback, because Ray calls home.
"""

import importlib
import subprocess
import sys
from pathlib import Path

BOXED = Path(__file__).resolve().parent.parent / "scripts" / "boxed"
BENCHMARKS = {
    "small": "objects",
    "large": "objects",
    "stores": "rivals",
    "rust": "in_rust",
    "members": "crowds",
    "queue": "queues",
    "cold": "objects",
    "memory": "footprint",
    "start": "footprint",
    "idle": "footprint",
    "many": "objects",
    "tenants": "tenants",
    "spilling": "spilling",
    "allocator": "allocator",
    "shared_list": "sharing",
    "loaders": "loaders",
    "loader_rivals": "loaders",
    "advice": "advice",
    "measuring": "advice",
    "cached_photos": "caching",
    "cached_half": "caching",
    "cached_ranks": "caching",
    "cached_large": "caching",
    "cached_volumes": "caching",
    "training": "whole_run",
    "shm": "dev_shm",
    "k8s": "patching",
    "ray_objects": "on_ray",
    "ray_tenants": "on_ray",
    "ray_trim": "on_ray",
    "ray_tide": "ray_store",
    "ray_turns": "ray_store",
    "ray_shapes": "ray_store",
    "ray_clients": "ray_store",
    "scan": "watching",
    "top": "watching",
}


def main(names: list[str]) -> int:
    if names[:1] == ["--inside"]:
        getattr(importlib.import_module(BENCHMARKS[names[1]]), names[1])()
        return 0
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"no benchmark named {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}")
    commands = ([BOXED, sys.executable, __file__, "--inside", name] for name in names or BENCHMARKS)
    return int(any([subprocess.run(command).returncode for command in commands]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
