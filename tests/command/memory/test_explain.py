"""`ebbtide explain`, against memory that was planted."""

import contextlib
import ctypes
import mmap
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from cgroups import memory_cgroup
from planting import HOSTILE, about, cache_file, explain, holding, in_a_box, is_inert, only
from support import (
    EBBTIDE,
    GIB,
    MIB,
    PATIENCE,
    ROOT,
    boxed,
    cargo_binary,
    need,
    need_modules,
    run,
    serving,
    started,
)

SHM = Path("/dev/shm")
NOBODY = 65534


def fill(path, nbytes):
    with open(path, "wb") as file:
        os.posix_fallocate(file.fileno(), 0, nbytes)


@pytest.fixture(scope="module")
def static_binary():
    need(shutil.which("make") and shutil.which("cargo"), "make and cargo")
    need(os.path.isabs(run(["cc", "-print-file-name=libc.a"]).stdout), "libc.a")
    path = ROOT / "target" / "static-for-tests" / "ebbtide"
    run(["make", "static", "STATIC_PROFILE=dev", f"STATIC={path}"], cwd=ROOT)
    return path


@in_a_box
def test_planted_memory_lands_in_its_rows():
    size = 512 * MIB
    forked_heap = f"""
        import os, time
        heap = b"x" * {size}
        for _ in range(3):
            if not os.fork(): time.sleep(600)
    """
    stored = f"import ebbtide; ref = ebbtide.connect().create({size}, 'u1').seal()"
    memfd = f"import os; os.posix_fallocate(os.memfd_create('planted'), 0, {size})"
    with memory_cgroup(4 * GIB) as cgroup, contextlib.ExitStack() as stack:
        stack.callback((SHM / "left").unlink)
        inside = {"preexec_fn": cgroup.enter}
        plant = lambda source: stack.enter_context(holding(source, **inside))  # noqa: E731
        store_holder, memfd_holder = plant(stored), plant(memfd)
        before = explain(**inside)["cgroup"]["categories"]
        plant(cache_file(size))
        cached = explain(**inside)["cgroup"]["categories"]
        plant(forked_heap)
        run(["fallocate", "-l", size, SHM / "left"], **inside)
        report, text = explain(**inside), run([EBBTIDE, "explain"], **inside).stdout

    assert (report["cgroup"]["total_bytes"], report["cgroup"]["limit_bytes"]) == (4 * GIB, 4 * GIB)
    meminfo = Path("/proc/meminfo").read_text()
    assert report["total_bytes"] == int(re.search(r"MemTotal: +(\d+)", meminfo)[1]) * 1024
    for account in (report, report["cgroup"]):
        forks = [entry["bytes"] for entry in account["processes"] if "heap =" in entry["command"]]
        assert len(forks) == 4 and sum(forks) == about(size)
        store = only(account["segments"], kind="store")
        assert store["bytes"] == about(size) == store["live_bytes"]
        assert store_holder.pid in store["pids"]
        assert only(account["segments"], kind="memfd", pids=[memfd_holder.pid])["bytes"] == about(
            size
        )
        assert only(account["segments"], kind="orphan", name="/dev/shm/left")["bytes"] == about(
            size
        )
        assert account["categories"]["shared"] == about(3 * size)
    after = report["cgroup"]["categories"]
    assert cached["cache"] - before["cache"] == about(size)
    assert after["heap"] - cached["heap"] == about(size)
    assert after["unattributed"] < 0.02 * size
    assert re.search(r"^cache .* reclaimable", text, re.MULTILINE)
    assert "512 MiB  rm /dev/shm/left  #" in text and f"kill {memfd_holder.pid}  #" in text


@in_a_box
def test_each_kind_of_segment_and_the_command_that_frees_it(tmp_path):
    need_modules("torch")
    libc, size = ctypes.CDLL(None), 8 * MIB
    run(["mount", "-t", "tmpfs", "tmpfs", tmp_path])
    fill(tmp_path / "at rest", size)
    sources = {
        "torch": f"import torch; t = torch.ones({size}, dtype=torch.uint8).share_memory_()",
        "python": f"""
            from multiprocessing import resource_tracker, shared_memory
            resource_tracker.register = lambda *_: None
            block = shared_memory.SharedMemory(create=True, size=1 << 30)
            block.buf[:{size}] = bytes({size})
        """,
        "deleted": f"""
            import tempfile
            file = tempfile.TemporaryFile(dir="/dev/shm"); file.write(bytes({size}))
        """,
        "anonymous": f"import mmap; m = mmap.mmap(-1, 1 << 30); m.write(bytes({size}))",
        "sysv": f"""
            import ctypes
            libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p
            ctypes.memset(libc.shmat(libc.shmget(0, 1 << 30, 0o600), None, 0), 1, {size})
        """,
    }
    assert libc.unshare(0x08000000) == 0, "a System V namespace of its own"
    with contextlib.ExitStack() as stack:
        holders = {kind: stack.enter_context(holding(source)) for kind, source in sources.items()}
        segments = explain()["segments"]
        for kind, holder in holders.items():
            assert only(segments, kind=kind, pids=[holder.pid])["bytes"] == about(size)
        assert only(segments, name=str(tmp_path / "at rest"), kind="tmpfs")["bytes"] == size
        planted = [segment for segment in segments if segment["bytes"] == about(size)]
        assert len(planted) == 6
        run(["bash", "-ec", "\n".join(segment["free_with"] for segment in planted)])
        assert all(holder.wait(PATIENCE) == -signal.SIGTERM for holder in holders.values())
    assert not [segment for segment in explain()["segments"] if segment["bytes"] == about(size)]


@in_a_box
def test_a_file_counts_once_and_is_no_orphan_while_it_is_mapped():
    fill(SHM / "first", 8 * MIB)
    (SHM / "deep").mkdir()
    os.link(SHM / "first", SHM / "deep" / "second")
    os.symlink(SHM, SHM / "loop")
    os.mkfifo(SHM / "pipe")
    untouched = """
        import ctypes, mmap, os, sys
        descriptor = os.open("/dev/shm/first", os.O_RDONLY)
        ctypes.CDLL(None).mmap(None, 4096, mmap.PROT_READ, int(sys.argv[1]), descriptor, 0)
        os.close(descriptor)
    """
    for holder in (
        holding(untouched, mmap.MAP_SHARED),
        holding(untouched, mmap.MAP_PRIVATE),
        holding("file = open('/dev/shm/deep/second')"),
    ):
        with holder as process:
            segment = only(explain()["segments"], bytes=8 * MIB)
        assert (segment["kind"], segment["pids"]) == ("tmpfs", [process.pid])


@in_a_box
def test_the_dev_shm_of_another_container():
    mounting = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs x /dev/shm && exec "$@"', "sh"]
    with holding(
        "open('/dev/shm/torch_1_2', 'wb').write(bytes(8 << 20))", prefix=mounting
    ) as other:
        segment = only(explain()["segments"], kind="orphan", bytes=8 * MIB)
        assert segment["free_with"] == f"rm /proc/{other.pid}/root/dev/shm/torch_1_2"


@in_a_box
def test_memory_whose_descriptor_is_in_transit_is_unattributed():
    in_transit = """
        import os, socket
        descriptor, pair = os.memfd_create("lost"), socket.socketpair()
        os.posix_fallocate(descriptor, 0, 256 << 20)
        socket.send_fds(pair[0], [b"x"], [descriptor]); os.close(descriptor)
    """
    with memory_cgroup(GIB) as cgroup, holding(in_transit, preexec_fn=cgroup.enter):
        categories = explain(preexec_fn=cgroup.enter)["cgroup"]["categories"]
    assert categories["unattributed"] == about(256 * MIB) and categories["shared"] < MIB


@in_a_box
def test_a_served_store_is_freed_part_by_part_even_when_another_is_stopped(tmp_path):
    path, stopped = tmp_path / "a b" / "store.sock", tmp_path / "stopped.sock"
    source = """
        import ebbtide, sys
        store = ebbtide.connect(sys.argv[1])
        store.create(192 << 20, "u1").seal(name="-a b")
        refs = [store.create(size << 20, "u1").seal() for size in (64, 384)][:1]
    """
    with serving(path, "--retain", "forever"), serving(stopped) as other:
        run([EBBTIDE, "stats", "--socket", stopped])
        other.send_signal(signal.SIGSTOP)
        with holding(source, path) as holder:
            segments = explain(timeout=10)["segments"]
            other.kill()
            store = only(segments, name=str(path))
            assert [store["live_bytes"], store["warm_bytes"]] == about([256 * MIB, 384 * MIB])
            assert "live_bytes" not in only(segments, name=str(stopped), kind="store")
            for verb in ("trim", "rm", "kill"):
                command = only(explain()["segments"], name=str(path))["free_with"]
                assert verb in command.split()[:2]
                run(["bash", "-c", command], env={"PATH": f"{Path(EBBTIDE).parent}:/bin"})
            assert holder.wait(PATIENCE) == -signal.SIGTERM


@in_a_box
def test_odd_bytes_stay_text_and_their_commands_work(tmp_path):
    name = os.fsdecode(HOSTILE.encode() + b"\xff (deleted)")
    fill(SHM / name, 160 * MIB)
    renamed = ["bash", "-c", 'exec -a "$0" "$@"', name]
    source = "import os, sys; os.posix_fallocate(os.memfd_create(sys.argv[1]), 0, 160 << 20)"
    with holding(source, name, prefix=renamed, env={"PYTHONHOME": sys.base_prefix}):
        text, raw = (run([EBBTIDE, "explain", *flags]).stdout for flags in ([], ["--json"]))
        segments = explain()["segments"]
    assert is_inert(text) and is_inert(raw) and text.count(r"\u{1b}[2J") >= 2
    assert only(segments, kind="memfd")["name"] == f"memfd:{HOSTILE}\\xff (deleted)"
    orphan = only(segments, kind="orphan", name=f"/dev/shm/{HOSTILE}\\xff (deleted)")
    assert (SHM / name).exists() and orphan["free_with"] in text
    run(["bash", "-c", orphan["free_with"]], cwd=tmp_path)
    assert not list(SHM.iterdir()) and not list(tmp_path.iterdir())


@in_a_box
def test_processes_and_files_that_vanish_mid_scan():
    churn = """
        import os
        while True:
            if not os.fork():
                os.write(os.memfd_create("brief"), bytes(1 << 20))
                open("/dev/shm/brief", "w").write("x"); os.unlink("/dev/shm/brief"); os._exit(0)
            os.wait()
    """
    fill(SHM / "steady", 8 * MIB)
    with started([sys.executable, "-c", "if 1:" + churn]) as churner:
        for _ in range(15):
            assert only(explain()["segments"], name="/dev/shm/steady")["bytes"] == 8 * MIB
        assert churner.poll() is None


def test_the_static_binary_carries_the_library_that_it_preloads(static_binary):
    job = "cd /dev/shm; fallocate -l 100M a; stat -c '%F %s' a; rm a"
    result = run([*boxed("64m"), static_binary, "run", "--shm", "--", "sh", "-ec", job])
    assert (result.stdout, result.stderr) == (f"regular file {100 * MIB}\n", "")


def test_the_static_binary_needs_no_other_file(static_binary, tmp_path):
    for directory in ("proc", "dev"):
        (tmp_path / directory).mkdir()
    (tmp_path / "dev" / "null").touch()
    shutil.copy(static_binary, tmp_path)

    def in_jail(command, before="mount -t proc proc proc"):
        line = f"{before} && PATH=$PATH:/usr/sbin chroot . /ebbtide {command}"
        return run([*boxed(), "sh", "-c", line], cwd=tmp_path, check=False)

    assert re.search("^total", in_jail("explain").stdout, re.MULTILINE)
    assert re.search("^ok +store", in_jail("doctor").stdout, re.MULTILINE)
    without_proc = in_jail("explain", before="true")
    assert without_proc.returncode == 1 and "read /proc" in without_proc.stderr


@in_a_box
def test_without_root_it_says_what_it_could_not_see():
    need("4294967295" in Path("/proc/self/uid_map").read_text(), "root")
    command = shutil.copy(cargo_binary("--bin", "ebbtide"), SHM)
    (SHM / "closed").mkdir(0o700)
    fill(SHM / "closed" / "file", 16 * MIB)
    fill(SHM / "roots", 8 * MIB)
    own = """
        import ctypes, mmap, os
        os.setgid(65534); os.setuid(65534)
        ctypes.CDLL(None).prctl(4, 1)  # Dumpable again, as if that user had started it.
        shared = mmap.mmap(-1, 1 << 30); shared.write(bytes(32 << 20))
        os.posix_fallocate(os.memfd_create("own"), 0, 24 << 20)
    """
    roots = (
        "import os; heap = b'x' * (256 << 20); os.write(os.memfd_create('roots'), bytes(1 << 20))"
    )
    with holding(roots) as root, holding(own) as user:
        report = explain(command=command, user=NOBODY, group=NOBODY, extra_groups=[])
    segments = report["segments"]
    assert only(report["processes"], pid=root.pid)["bytes"] == pytest.approx(256 * MIB, rel=0.05)
    assert only(segments, kind="anonymous", pids=[user.pid])["bytes"] == about(32 * MIB)
    assert only(segments, kind="memfd")["bytes"] == 24 * MIB
    assert only(segments, name="/dev/shm")["bytes"] == 16 * MIB
    assert only(segments, name="/dev/shm/roots")["kind"] == "tmpfs", "root may have it open"
    assert all(word in " ".join(report["not_seen"]) for word in ("Run as root", "closed tmpfs"))
