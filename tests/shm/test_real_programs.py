"""Programs that need more than 64 MiB of /dev/shm work in 64 MiB, with no privilege."""

import shutil
import sys
from pathlib import Path

import pytest
from boxes import AS_NOBODY, PROGRAMS, RUN

from support import need, need_modules

USERS = pytest.mark.parametrize("user", [[], AS_NOBODY], ids=["root", "nobody"])


@USERS
@pytest.mark.parametrize("workload", ["segment", "folder", "shell", "mpi"])
def test_a_workload(box, user, workload):
    need(workload != "mpi" or shutil.which("mpicc"), "Open MPI")
    box.open_python_to_others()
    program = [sys.executable, PROGRAMS / "shm_users.py", workload]
    result = box.run(*user, *RUN, *program, env={"HOME": "/tmp"})
    assert result.stdout == "right\n"
    assert "ebbtide:" not in result.stderr
    box.await_quiet()
    assert not list(box.dev_shm.iterdir())


def test_a_parallel_hash_join_in_a_postgresql_that_changes_its_user(box):
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    need(versions, "PostgreSQL")
    server = [
        *AS_NOBODY,
        "sh",
        "-c",
        (PROGRAMS / "postgres.sh").read_text(),
        "",
        versions[-1].parent,
    ]
    assert "No space left on device" in box.run(*server, check=False).stderr
    result = box.run(*RUN, *server)
    assert "Parallel Hash Join" in result.stdout
    assert result.stdout.endswith("\n90000\n")
    assert result.stderr == ""


@pytest.mark.parametrize("flags", [[], ["--ray"]], ids=["alone", "with --ray"])
def test_a_stock_ray(box, flags):
    need_modules("ray")
    result = box.run(*RUN[:-1], *flags, "--", sys.executable, PROGRAMS / "stock_ray.py", *flags)
    assert result.stdout == "right\n"
    assert "instead of /dev/shm" not in result.stderr and "ebbtide:" not in result.stderr


@pytest.mark.parametrize(
    ("minor", "failure"), [(11, "No space left"), (18, "Bus error"), (30, "No space left")]
)
def test_nccls_calls(box, compiled, minor, failure):
    program = compiled("nccl_calls")
    ranks = f"{program} create {minor} | {program} attach {minor}"
    assert failure in box.run("sh", "-c", ranks, check=False).stderr
    box.run("sh", "-c", "rm /dev/shm/*")
    assert box.job(ranks).stdout == "right\n"


def test_nccls_calls_between_two_containers_of_a_pod(box, compiled):
    program, job = compiled("nccl_calls"), " ".join(RUN)
    container = "unshare --pid --fork --mount-proc"
    ranks = f"{container} {job} {program} create 30 | {container} {job} {program} attach 30"
    assert box.as_host("sh", "-c", ranks).stdout == "right\n"


@pytest.mark.parametrize(
    "breakage",
    [
        "mount -o remount,ro /dev/shm",
        "mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3; mknod /dev/urandom c 1 9",
    ],
    ids=["read-only", "missing"],
)
def test_with_no_dev_shm_to_write_to(box, breakage):
    need_modules("torch")
    box.as_host("sh", "-ec", breakage)
    for program in ["without_dev_shm.py", "no_dev_shm.py"]:
        result = box.run(*RUN, sys.executable, PROGRAMS / program)
        assert result.stdout.endswith("right\n")
        assert "ebbtide:" not in result.stderr
