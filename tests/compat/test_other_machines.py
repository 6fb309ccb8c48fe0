"""One self-checking job, on machines that lack something that this one has."""

import ctypes.util
import json
import sys
from pathlib import Path

import pytest

from cgroups import memory_cgroup
from support import EBBTIDE, MIB, ROOT, boxed, need, python, run

HERE = Path(__file__).parent
JOB = [EBBTIDE, "run", "--retain", "0", "--", sys.executable, HERE / "job.py"]
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
NOBODY = 65534


def after(*lines):
    """A command prefix: a box of its own, which these lines of shell prepare."""
    return [*boxed(), "bash", "-ec", "\n".join([*lines, 'exec "$@"']), "bash"]


def pretending(machine):
    need(ctypes.util.find_library("seccomp"), "libseccomp")
    return [sys.executable, HERE / "pretend.py", machine]


def as_pid_1():
    return [*boxed(), "unshare", "--pid", "--fork", "--mount-proc"]


def imposing_huge_pages():
    """Changes only what the box is told. `make kernels` changes the real setting."""
    need(HUGE_PAGES.exists(), "transparent huge pages")
    setting = "[always] within_size advise never deny force"
    return after(f"mount -t tmpfs x {HUGE_PAGES}", f"echo '{setting}' > {HUGE_PAGES}/shmem_enabled")


def as_nobody():
    """With no capability at all. A user namespace keeps a Python in root's home within reach."""
    prefix = [*boxed(), "unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}"]
    need(run([*prefix, "true"], check=False).returncode == 0, "user namespaces")
    return prefix


MACHINES = {
    "Linux 3.17": lambda: pretending("Linux 3.17"),
    "Linux 5.14": lambda: pretending("Linux 5.14"),
    "a strict sandbox": lambda: pretending("a strict sandbox"),
    "vm.memfd_noexec=2": lambda: pretending("vm.memfd_noexec=2"),
    "imposed huge pages": imposing_huge_pages,
    "imposed huge pages on Linux 3.17": lambda: imposing_huge_pages() + pretending("Linux 3.17"),
    "an ordinary user": as_nobody,
    "low ulimits": lambda: after(
        "export OPENBLAS_NUM_THREADS=1", "ulimit -n 256 -v 4194304 -f 524288 -l 0"
    ),
    "a read-only /dev/shm": lambda: after("mount -t tmpfs -o ro x /dev/shm"),
    "no /dev and no /sys": lambda: after("mount -t tmpfs x /dev", "mount -t tmpfs x /sys"),
    "PID 1": as_pid_1,
}


@pytest.mark.parametrize("machine", MACHINES)
def test_a_job_gets_its_bytes_and_gives_its_memory_back(machine):
    result = run([*MACHINES[machine](), *JOB], env={"PYTHONPATH": str(ROOT / "tests")})
    assert result.stdout == "checked\n"


def test_a_limit_holds_and_batches_are_carried_on_an_imitation_of_gvisor():
    need(ctypes.util.find_library("seccomp"), "libseccomp")
    job = [EBBTIDE, "run", "--limit", "64MiB", "--", sys.executable, HERE / "job_on_gvisor.py"]
    env = {"PYTHONPATH": str(ROOT / "tests")}
    assert run([sys.executable, HERE / "gvisor.py", *job], env=env).stdout == "checked\n"


def test_signals_do_not_keep_an_old_kernel_from_ever_backing_an_object(served):
    source = "import ebbtide; assert ebbtide.get(ebbtide.put(b'x' * (1 << 25))) == b'x' * (1 << 25)"
    prefix = pretending("an old kernel and a profiler")
    python(source, prefix=prefix, env={"EBBTIDE_SOCKET": str(served)})


def test_a_server_that_has_left_root_can_connect_on_an_old_kernel(node):
    source = """
        import ebbtide, os, sys
        os.setuid(61001)
        store = ebbtide.connect(sys.argv[1])
        print(store.get(store.put(b"stored")))
    """
    node.write("64MiB", a={})
    with node.running():
        assert "stored" in python(source, node.socket("a"), prefix=pretending("Linux 3.17")).stdout


def test_mappings_opt_out_of_imposed_huge_pages():
    source = """
        import ebbtide, os, re
        queue, array = ebbtide.Queue(), __import__("numpy").ones(1 << 20)
        queue.put(array)
        received, view = queue.get(), ebbtide.get(ebbtide.put(array))
        os.fork() or os._exit(0)
        del received
        smaps = open("/proc/self/smaps").read()
        print(*re.findall(r" r.-s .*memfd:ebbtide(?:.*\\n)+?VmFlags:(.*)", smaps), sep="\\n")
    """
    flags = python(source, prefix=imposing_huge_pages()).stdout.splitlines()
    assert len(flags) >= 3 and all("nh" in line.split() for line in flags)


def test_a_program_that_is_pid_1_reaps_its_own_child_and_none_of_ours():
    source = """if 1:
        import os, time
        child = os.fork() or time.sleep(0.5) or os._exit(0)
        assert (os.getpid(), os.wait()) == (1, (child, 0))
    """
    run([*as_pid_1(), EBBTIDE, "run", "--", sys.executable, "-c", source])


def test_a_v1_limit_above_the_containers_own_cgroup_is_heeded(cgroup):
    if not (cgroup.directory / "memory.limit_in_bytes").exists():
        pytest.skip("only cgroup v1 tells such a limit")
    with memory_cgroup(None, below=cgroup) as inner:
        prefix = after(f"mount --bind {inner.directory} /sys/fs/cgroup/memory")
        source = f"import ebbtide; ebbtide.connect().create({600 * MIB}, 'uint8')"
        result = python(source, prefix=prefix, preexec_fn=inner.enter, check=False)
    assert "container's memory limit (512 MiB)" in result.stderr and cgroup.oom_kills() == 0


@pytest.mark.parametrize(
    ("prefix", "status", "cause"),
    [
        (lambda: pretending("no memfd"), "fail", "cannot create the arena"),
        (lambda: pretending("no file locks"), "fail", "no open file description locks"),
        (lambda: pretending("no holes"), "warn", "keeps its peak"),
        (lambda: after("mount -t tmpfs x /proc"), "fail", "is /proc mounted?"),
    ],
    ids=["no memfd", "no file locks", "no holes", "no /proc"],
)
def test_doctor_names_what_a_store_cannot_do_without(prefix, status, cause):
    result = run([*prefix(), EBBTIDE, "doctor", "--json"], check=False)
    store = next(check for check in json.loads(result.stdout)["checks"] if check["name"] == "store")
    assert store["status"] == status and cause in store["detail"] + result.stderr
