"""A job's processes share its store, however they are started."""

import sys
from pathlib import Path

import pytest

import ebbtide
from support import PATIENCE, eventually, is_running, keeper_of, python, run

PROGRAMS = Path(__file__).with_name("programs")
methods = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


def printed_by(name, *arguments):
    result = run([sys.executable, "-W", "error", PROGRAMS / name, *arguments])
    assert result.stderr == ""
    return result.stdout


@methods
def test_a_store_a_ref_and_a_queue_pass_to_children(method):
    assert printed_by("pass_to_a_child.py", method) == "42 0\n"


@methods
@pytest.mark.parametrize("first_import", ["parent", "worker"])
def test_a_ref_from_a_pool_outlasts_its_worker(method, first_import):
    assert printed_by("refs_from_a_pool.py", method, first_import) == "[0] [1] [2] 0 1 2\n"


@methods
@pytest.mark.parametrize("depth", [2, 4])
def test_any_descendant_may_be_the_first_to_need_the_store(method, depth):
    assert printed_by("a_descendant_is_first.py", method, depth) == "from below\n"


def test_the_store_waits_for_a_parent_that_has_not_connected_yet():
    source = """
        import ebbtide, subprocess, sys, time
        subprocess.run([sys.executable, "-c", "import ebbtide; ebbtide.put(5, name='name')"])
        time.sleep(0.6)
        print(ebbtide.get("name"))
    """
    assert python(source).stdout == "5\n"


def test_many_that_need_it_at_once_start_one_store():
    source = """
        import ebbtide, os
        for number in range(16):
            if os.fork() == 0:
                ebbtide.put(None, name=str(number))
                os._exit(0)
        print(sum(os.wait()[1] for _ in range(16)), len(ebbtide.connect().names()))
    """
    assert python(source).stdout == "0 16\n"


def test_separate_jobs_have_separate_stores():
    ebbtide.put(1, name="this job's")
    try:
        assert python("import ebbtide; print(ebbtide.connect().names())").stdout == "[]\n"
    finally:
        ebbtide.connect().delete("this job's")


def test_a_job_can_connect_again_after_its_keeper_has_died():
    result = python(PROGRAMS / "connect_again.py", check=False)
    assert result.stdout == "2\n" and "ObjectGone" in result.stderr, result.stderr


def test_closing_one_handle_leaves_the_others():
    with ebbtide.connect() as first:
        second, ref = ebbtide.connect(), ebbtide.put(1)
    first.close()
    with pytest.raises(ebbtide.StoreGone, match="closed"):
        first.get(ref)
    assert second.get(ref) == ebbtide.get(ref) == 1


def test_a_store_with_a_limit_ends_with_its_last_user():
    with ebbtide.connect(limit="16MiB") as store:
        keeper, ref = keeper_of(store), store.put(1)
    assert is_running(keeper)
    del ref
    assert eventually(lambda: not is_running(keeper), PATIENCE)


@pytest.mark.parametrize(
    "setup",
    [
        "os.close(0); os.close(1); os.close(2)",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "os.environ.clear(); os.chdir('/')",
        "os.environ['EBBTIDE_JOB'] = 'mangled'",
        "signal.signal(signal.SIGALRM, lambda *_: 0); signal.setitimer(0, 0.001, 0.001)",
        "resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 28, 1 << 28))",
    ],
)
def test_the_store_starts_in_an_unusual_process(setup):
    python(f"""
        import os, resource, signal
        {setup}
        import ebbtide
        assert ebbtide.get(ebbtide.put(bytes(1 << 26), name="name")) == bytes(1 << 26)
        signal.setitimer(0, 0)
    """)


def test_daemon_threads_in_the_store_do_not_spoil_the_exit():
    assert python(PROGRAMS / "exit_with_busy_threads.py").stderr == ""


def test_a_daemon_stands_in_for_the_process_that_began_its_job():
    result = python(PROGRAMS / "daemon.py")
    assert (result.stdout, result.stderr) == ("kept\n", "")
