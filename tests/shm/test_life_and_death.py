"""No file is lost, leaked or mistaken for another, whoever dies."""

import os
import signal
import sys

import pytest
from boxes import AS_NOBODY, NOBODY, PROGRAMS, RUN

from support import MIB, PATIENCE, ROOT, eventually, is_running, need, run

STAGE = "echo data >/dev/shm/small; fallocate -l 100M /dev/shm/large"
NO_SUCH_FILE = "No such file or directory"


def staging(box, then=":", **options):
    """A job that has made two files, and goes on when it is sent a line."""
    return box.start(*RUN, "sh", "-ec", f"{STAGE}; echo; read line; {then}", **options)


def kill(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not any(map(is_running, pids)), PATIENCE)


def names(box):
    return sorted(path.name for path in box.dev_shm.iterdir())


def test_growth_past_the_cgroups_limit_is_enospc(cgroup, box):
    result = box.run(*RUN, sys.executable, PROGRAMS / "growing.py", preexec_fn=cgroup.enter)
    assert (result.stdout, cgroup.oom_kills()) == ("right\n", 0)


def test_the_limit_is_that_of_the_process_that_asks(cgroup, box):
    move_in = f"echo $$ >{cgroup.directory}/cgroup.procs"
    result = box.job(f"{move_in}; truncate -s 600M /dev/shm/a", check=False)
    assert "No space left" in result.stderr


def test_a_removed_files_memory_is_back_while_the_job_runs(cgroup, box):
    staging(box, preexec_fn=cgroup.enter)
    assert cgroup.shmem_bytes() >= 99 * MIB
    (box.dev_shm / "large").unlink()
    assert eventually(lambda: cgroup.shmem_bytes() < 8 * MIB, 2)


def test_the_death_of_the_keeper_and_of_each_holder_loses_nothing(box, compiled):
    reader = compiled("reader")
    job = staging(box, f"{reader} small; fallocate -l 100M /dev/shm/new; rm /dev/shm/*")
    kill([pid for pid, name in box.processes().items() if name not in ("sh", "ebbtide-shm")])
    for which in [0, 1, 1, 0]:
        assert eventually(lambda: len(box.holders()) == 2, PATIENCE)
        kill([box.holders()[which]])
    assert eventually(lambda: len(box.holders()) == 2, PATIENCE)
    os.kill(box.holders()[1], signal.SIGSTOP)
    assert eventually(lambda: "data" in box.run(reader, "small").stdout, PATIENCE)
    assert job.communicate("\n") == ("data\n\n" * 3, "")
    assert job.returncode == 0
    box.await_quiet()


@pytest.mark.parametrize("spared", ["ebbtide-shm", None])
def test_a_killed_job_leaves_no_memory(cgroup, box, spared):
    job = staging(box, preexec_fn=cgroup.enter)
    doomed = [pid for pid, name in box.processes().items() if name != spared]
    # The parent first, and stopped, so that no holder is replaced or tidies up.
    for pid in [] if spared else box.holders()[:1]:
        os.kill(pid, signal.SIGSTOP)
    kill(sorted(doomed, reverse=True))
    assert eventually(lambda: cgroup.shmem_bytes() < MIB, 2)
    said = job.stderr.read() if spared else box.job("true").stderr
    assert "killed" in said and "2 files (/dev/shm/large, /dev/shm/small)" in said
    assert names(box) == []
    box.await_quiet()


def test_a_stale_name_opens_nothing_when_the_holders_pid_is_used_again(box, compiled):
    staging(box)
    waiting, serving = box.holders()
    with open(f"/proc/{serving}/status") as status:
        inner_pid = int(next(line for line in status if line.startswith("NSpid")).split()[-1])
    os.kill(waiting, signal.SIGSTOP)
    kill([serving, waiting])
    # The new owner of the pid has a file open under every number that the holder used.
    successor = (
        'for n in $(seq 10 600); do eval "exec $n</etc/passwd"; done; echo $$; exec sleep 99'
    )
    reuse = f"echo {inner_pid - 1} >/proc/sys/kernel/ns_last_pid; bash -c '{successor}' 2>&- &"
    wait = f"until [ -e /proc/{inner_pid}/fd/600 ]; do :; done"
    script = f"{reuse} {wait}; {compiled('reader')} small; kill $!"
    assert eventually(
        lambda: box.run("test", "-e", f"/proc/{inner_pid}", check=False).returncode, PATIENCE
    )
    lines = box.as_host("sh", "-c", script, timeout=PATIENCE).stdout.splitlines()
    assert lines[:3] == [str(inner_pid), NO_SUCH_FILE, NO_SUCH_FILE]
    assert "symbolic links" in lines[3]


def test_a_copy_of_a_removed_files_link_opens_no_later_file(box):
    program = [sys.executable, PROGRAMS / "old_links.py"]
    # With so few descriptors, the holder soon uses each number again.
    assert box.run("prlimit", "--nofile=64", *RUN, *program).stdout == "right\n"


def test_a_job_that_meets_a_stale_name_finds_it_free(box):
    job = box.start(
        *RUN, "sh", "-ec", "echo; read line; test ! -e /dev/shm/small; set -C; : >/dev/shm/large"
    )
    before = box.holders()
    staging(box)
    waiting, serving = (pid for pid in box.holders() if pid not in before)
    os.kill(waiting, signal.SIGSTOP)
    kill([serving, waiting])
    job.communicate("\n")
    assert job.returncode == 0


def test_what_a_job_leaves_on_purpose_is_there_for_the_next(cgroup, box):
    staged = box.job(
        f"{STAGE}; chmod 604 /dev/shm/small; ln /dev/shm/small /dev/shm/twin",
        preexec_fn=cgroup.enter,
    )
    assert "the job left 1 file (/dev/shm/large), 100 MiB" in staged.stderr
    small = box.dev_shm / "small"
    assert (small.read_text(), small.lstat().st_mode, small.lstat().st_nlink) == (
        "data\n",
        0o100604,
        2,
    )
    mapped = (
        "from multiprocessing.shared_memory import SharedMemory as S; "
        "m = S('large'); print(m.size); m.unlink()"
    )
    assert box.run(*RUN, sys.executable, "-c", mapped).stdout == f"{100 * MIB}\n"
    box.await_quiet()
    assert names(box) == ["small", "twin"]
    assert cgroup.shmem_bytes() < MIB


def assert_staged_files_stay(box, result, text):
    assert "the job left 1 file (/dev/shm/large)" in result.stderr
    assert (box.dev_shm / "small").read_text() == text


def test_a_job_that_ends_in_a_program_without_the_library_was_not_killed(box):
    assert_staged_files_stay(box, box.job(f"{STAGE}; exec env -i true"), "data\n")


def test_a_job_can_still_be_killed_after_an_exec_that_failed(box):
    script = f"{STAGE}; shopt -s execfail; exec /dev/null; kill -9 $$"
    assert "job was killed" in box.run(*RUN, "bash", "-c", script, check=False).stderr


@pytest.mark.parametrize("linking", ["internal", "external"], ids=["static", "dynamic"])
def test_a_go_program_gets_the_right_data_and_its_exit_is_no_kill(box, tmp_path, linking):
    need((go := ROOT / ".venv/go/bin/go").exists(), "the Go that `make test-shm` installs")
    offline = {"GOTOOLCHAIN": "local", "GOPROXY": "off", "GOCACHE": str(ROOT / "target/go")}
    build = [go, "build", f"-ldflags=-linkmode={linking}", "-o", tmp_path, PROGRAMS / "stager.go"]
    run(build, env=offline | {"CGO_ENABLED": "1", "CC": "gcc"})
    result = box.run(*RUN, tmp_path / "stager", STAGE)
    assert result.stdout == "data\n"
    assert_staged_files_stay(box, result, "data\nmore\n")


def test_a_file_that_another_user_leaves_stays_theirs(box):
    assert box.run(*RUN, *AS_NOBODY, "sh", "-c", "echo data >/dev/shm/a").stderr == ""
    box.await_quiet()
    assert ((box.dev_shm / "a").lstat().st_uid, (box.dev_shm / "a").read_text()) == (
        NOBODY,
        "data\n",
    )


def test_a_set_uid_program_gets_an_error(box, compiled):
    box.run("install", "--mode=4755", "--owner=nobody", compiled("reader"), "/dev/shm/reader")
    result = box.job("echo data >/dev/shm/a; /dev/shm/reader a; rm /dev/shm/a")
    assert result.stdout == "Permission denied\n" * 2 + "Too many levels of symbolic links\n"
    assert result.stderr == ""


def test_a_containers_first_process_leaves_what_fits_and_says_what_does_not(box):
    staged = box.as_host("unshare", "--pid", "--fork", "--mount-proc", *RUN, "sh", "-ec", STAGE)
    assert "removed" in staged.stderr and "/dev/shm/large" in staged.stderr
    assert names(box) == ["small"]
    assert (box.dev_shm / "small").read_text() == "data\n"


def test_a_daemon_keeps_its_job_going(box, tmp_path):
    os.mkfifo(cue := tmp_path / "cue")
    work = f"read line <{cue}; cd /dev/shm; fallocate -l 100M new; rm large new; echo right >{cue}"
    # It returns only when the holder has closed its output.
    assert box.job(f"{STAGE}; setsid sh -ec '{work}' >/dev/null 2>&1 &").stderr == ""
    cue.write_text("\n")
    assert cue.read_text() == "right\n"
    box.await_quiet()


def test_those_without_the_library_get_the_data_or_an_error(box, compiled):
    static, dynamic = compiled("reader", "-static"), compiled("reader")
    loop = "Too many levels of symbolic links\n"
    job = staging(box, f"{static} small; env -i {dynamic} small")
    assert box.run(dynamic, "small").stdout == "data\n\n" * 2 + loop
    assert "Permission denied" in box.run(*AS_NOBODY, "cat", "/dev/shm/small", check=False).stderr
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    assert box.as_host(*container, dynamic, "small").stdout == f"{NO_SUCH_FILE}\n" * 2 + loop
    # Another job that cannot reach the holder must not take it for dead.
    stranger = box.as_host(*container, "--net", *RUN, dynamic, "small")
    assert stranger.stdout == "Object is remote\n" * 3
    assert job.communicate("\n")[0] == ("data\n\n" * 2 + loop) * 2


def test_a_job_inside_a_job_shares_its_files(box):
    inner = " ".join(RUN)
    result = box.job(f"{inner} sh -c '{STAGE}'; cat /dev/shm/small; rm /dev/shm/*")
    assert (result.stdout, result.stderr) == ("data\n", "")
