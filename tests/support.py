"""What the tests share: running real programs, and reading the kernel's own figures."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ROOT = Path(__file__).resolve().parent.parent
EBBTIDE = str(Path(sys.executable).with_name("ebbtide"))
BOXED = str(ROOT / "scripts" / "boxed")


def need(is_available, what):
    """Skips the test for a user who lacks something. CI must lack nothing."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_modules(*names):
    for name in names:
        need(importlib.util.find_spec(name), f"the {name} package")


@functools.cache
def _can_box():
    return (
        shutil.which("unshare")
        and subprocess.run([BOXED, "true"], capture_output=True).returncode == 0
    )


def boxed(shm="8g"):
    """A command prefix for a container's world: its own /dev/shm, processes and loopback."""
    need(_can_box(), "root or user namespaces, with unshare and ip")
    return [BOXED, "--shm", shm]


def clean_environment(**extra):
    """The environment of a new job, outside the one that pytest is in."""
    return {k: v for k, v in os.environ.items() if not k.startswith("EBBTIDE_")} | extra


def run(command, *, check=True, env=None, timeout=200, **options):
    result = subprocess.run(
        [str(word) for word in command],
        env=clean_environment(**env or {}),
        capture_output=True,
        text=options.pop("text", True),
        timeout=timeout,
        **options,
    )
    assert not check or result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result


def script(directory, source, name="program.py"):
    """Writes a program to a file, which is how spawned children find it."""
    path = directory / name
    path.write_text(textwrap.dedent(source))
    return path


def eventually(condition, seconds):
    """Waits for `condition()` to be true, and returns its last value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


def kernel_bytes(keeper_pid):
    """What the kernel has backed of a store's files, without asking the store."""
    blocks = {}
    for path in Path(f"/proc/{keeper_pid}/fd").iterdir():
        try:
            if os.readlink(path).startswith("/memfd:ebbtide"):
                stat = path.stat()
                blocks[stat.st_ino] = stat.st_blocks
        except FileNotFoundError:
            continue
    assert blocks, f"process {keeper_pid} has no store"
    return 512 * sum(blocks.values())
