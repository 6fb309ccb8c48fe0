"""What the tests share: running real programs, and reading the kernel's own figures."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import signal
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
# Seconds to wait for what is sure to happen, but has no promised deadline.
PATIENCE = 60
# What a store at rest may hold beyond its live objects.
ALLOWANCE_BYTES = 8 * MIB
# What `backed_bytes` is the sum of, by P5.
PARTS = [
    "live_bytes",
    "slack_bytes",
    "warm_bytes",
    "cached_bytes",
    "bookkeeping_bytes",
    "returning_bytes",
]
PF_EXITING = 4


def need(is_available, what):
    """Skips the test for a user who lacks something. CI must lack nothing."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def has_module(name):
    # A mere folder, such as tests/ray, has a spec but no origin.
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin)


def need_modules(*names):
    for name in names:
        need(has_module(name), f"the {name} package")


@functools.cache
def can_box():
    return (
        shutil.which("unshare")
        and subprocess.run([BOXED, "true"], capture_output=True).returncode == 0
    )


def boxed(shm="8g"):
    """A command prefix for a container's world: its own /dev/shm, processes and loopback."""
    need(can_box(), "root or user namespaces, with unshare and ip")
    return [BOXED, "--shm", shm]


def clean_environment(**extra):
    """The environment of a new job, outside the one that pytest is in."""
    return {k: v for k, v in os.environ.items() if not k.startswith("EBBTIDE_")} | extra


def run(command, *, check=True, env=None, timeout=600, **options):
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
    while True:
        # Before the look, so that a stall of ours never leaves an old answer as the last.
        is_last = time.monotonic() >= deadline
        if (value := condition()) or is_last:
            return value
        time.sleep(0.02)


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


def keeper_of(store):
    return store.stats()["keeper_pid"]


def assert_empties(store):
    def has_no_blocks():
        store.trim()
        stats = store.stats()
        return stats["slack_bytes"] == stats["warm_bytes"] == 0

    assert store.stats()["objects"] == 0
    # A block that was granted a moment ago is still waiting to be claimed.
    assert eventually(has_no_blocks, 1), store.stats()
    assert kernel_bytes(keeper_of(store)) < MIB, store.stats()


def is_running(pid):
    """A zombie has given back all that it had, and reaping it is not our business."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return "\nState:\tZ" not in status or "\nThreads:\t1\n" not in status


def kill_keeper(store):
    pid = keeper_of(store)
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not is_running(pid), PATIENCE)


def mappings():
    return Path("/proc/self/maps").read_text().splitlines()


def is_in_store(address):
    """Whether the kernel says that this address shows a store's memory."""
    for line in mappings():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return "/memfd:ebbtide-arena" in line
    return False


def descriptor_count():
    return len(os.listdir("/proc/self/fd"))


def _may_have(marker, process):
    """An exiting process loses its environment before its descriptors, so any such may be ours."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if marker.encode() in (process / "environ").read_bytes():
            return True
    flags = int((process / "stat").read_bytes().rpartition(b")")[2].split()[6])
    return flags & PF_EXITING and is_running(process.name)


def processes_with(marker):
    """The running processes that have inherited `marker` in their environment, or may have."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if _may_have(marker, process):
                found.append(int(process.name))
    return found


@functools.cache
def _can_trace():
    return shutil.which("strace") and run(["strace", "true"], check=False).returncode == 0


def strace(*options):
    """A command prefix."""
    need(_can_trace(), "strace, and the right to use it")
    return ["strace", "-qq", *options]


def python(program, *arguments, prefix=(), env=None, **options):
    """Runs a few lines, or a file that may import these helpers, as a job of its own."""
    if isinstance(program, Path):
        words, env = [program], {"PYTHONPATH": str(ROOT / "tests")} | (env or {})
    else:
        words = ["-c", textwrap.dedent(program)]
    return run([*prefix, sys.executable, *words, *arguments], env=env, **options)


@contextlib.contextmanager
def started(command, *, env=None, **options):
    """A program in a session of its own, whose whole group is killed afterwards."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [str(word) for word in command],
        env=clean_environment(**env or {}),
        start_new_session=True,
        text=True,
        **pipes | options,
    ) as process:
        try:
            yield process
        finally:
            # Until it is reaped, its id cannot have gone to another.
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def serving(socket, *options):
    with started([EBBTIDE, "serve", "--socket", socket, *options]) as server:
        assert "serving at" in (line := server.stderr.readline()), line
        yield server


@functools.cache
def cargo_binary(kind, name):
    """Builds a `--bin` or an `--example` of the command's crate, as `cargo test` does."""
    need(shutil.which("cargo"), "cargo")
    build = ["cargo", "build", "--locked", "--message-format=json", "-p", "ebbtide-cli", kind, name]
    messages = map(json.loads, run(build, cwd=ROOT).stdout.splitlines())
    return next(message["executable"] for message in messages if message.get("executable"))


def memory_bytes(pid="self"):
    """A process's `Pss`, `Pss_Anon`, `Pss_Shmem` and so on."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    return {line.split(":")[0]: int(line.split()[1]) * KIB for line in lines}
