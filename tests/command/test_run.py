"""Under `ebbtide run`, a program behaves as if it had been started directly."""

import json
import os
import pty
import signal
import socket
import sys
import uuid

import pytest

import ebbtide
from support import (
    EBBTIDE,
    MIB,
    PATIENCE,
    boxed,
    cargo_binary,
    eventually,
    is_running,
    processes_with,
    python,
    run,
    script,
    started,
)

RUN = [EBBTIDE, "run", "--"]
NOTICE = "nothing attached"
IS_PATCHED = "import multiprocessing.queues as q; print(q._ForkingPickler.__module__.split('.')[0])"


@pytest.mark.parametrize("status", [0, 1, 42, 255])
def test_the_exit_status_is_the_programs(status):
    result = python(f"raise SystemExit({status})", prefix=RUN, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (status, "", "")


@pytest.mark.parametrize("name", ["TERM", "KILL", "INT", "PIPE", "XFSZ"])
def test_death_by_a_signal_is_reported_as_that(name):
    result = run([*RUN, "sh", "-c", f"ulimit -c 0; kill -{name} $$; sleep 9"], check=False)
    assert result.returncode == -signal.Signals[f"SIG{name}"]


def test_a_command_that_cannot_start_has_a_shells_status(tmp_path):
    for program, status in [(tmp_path / "missing", 127), (script(tmp_path, ""), 126)]:
        result = run([*RUN, program], check=False)
        assert result.returncode == status
        assert str(program) in result.stderr and NOTICE not in result.stderr


def test_arguments_and_streams_pass_untouched():
    words = ["--limit", "", "a b", "--", os.fsdecode(b"\xff")]
    source = "import sys; print(ascii(sys.argv[1:]), input()); print('oh', file=sys.stderr)"
    result = python(source, *words, prefix=RUN, input="typed\n")
    assert (result.stdout, result.stderr) == (f"{words!a} typed\n", "oh\n")


@pytest.mark.parametrize("setup", [":", "trap '' INT HUP"])
def test_the_process_is_as_it_was_inherited(setup):
    def report(*prefix):
        shell = ["sh", "-c", f'{setup}; exec "$@" 7</dev/null', "sh", *prefix]
        probe = "grep -E 'Sig(Ign|Blk)|Umask' /proc/self/status; ls /proc/self/fd; ulimit -n; env"
        lines = run([*shell, "sh", "-c", probe], env={"LC_ALL": "", "LANG": "C"}).stdout
        return sorted(line for line in lines.splitlines() if not line.startswith("EBBTIDE_"))

    assert report(*RUN) == report()


def test_the_program_has_no_children_that_it_did_not_start():
    source = "import ebbtide, os; ebbtide.put(1); os.wait()"
    assert "ChildProcessError" in python(source, prefix=RUN, check=False).stderr


COUNTS_SIGNALS = """
    import ebbtide, os, signal, sys
    watched = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    print("foreground" if os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp() else "ready", flush=True)
    seen = [signal.sigwaitinfo(watched).si_signo]
    while again := signal.sigtimedwait(watched, 0.2):
        seen.append(again.si_signo)
    print(seen, ebbtide.get(ebbtide.put("alive")))
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGRTMIN])
def test_each_signal_arrives_once(tmp_path, send, number):
    with started([*RUN, sys.executable, script(tmp_path, COUNTS_SIGNALS)]) as job:
        assert job.stdout.readline() == "ready\n"
        send(job.pid, number)
        assert job.communicate(timeout=PATIENCE) == (f"[{number:d}] alive\n", "")


def test_the_program_has_the_terminal_and_gets_ctrl_c_once(tmp_path):
    ours, theirs = pty.openpty()
    login = [sys.executable, "-c", LOGIN, *RUN, sys.executable, script(tmp_path, COUNTS_SIGNALS)]
    with open(ours, "rb") as screen, started(login, stdin=theirs, stdout=theirs) as job:
        os.close(theirs)
        assert screen.readline() == b"foreground\r\n"
        os.write(ours, b"\x03")
        assert screen.readline() == b"^C[2] alive\r\n"
        assert job.wait(PATIENCE) == 0


LOGIN = """\
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.argv[1], sys.argv[1:])"""


def test_a_checkpoint_can_be_stored_after_sigterm_to_every_process(tmp_path):
    source = """
        import ebbtide, signal, sys, time
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        before = ebbtide.put(b"before")
        print(ebbtide.connect().stats()["keeper_pid"], flush=True)
        signal.sigwait({signal.SIGTERM})
        time.sleep(1)
        ebbtide.put(bytes(32 << 20), name="checkpoint")
        print(ebbtide.get(before), len(ebbtide.get("checkpoint")))
    """
    with started([*RUN, sys.executable, script(tmp_path, source)]) as job:
        # Schedulers signal the whole cgroup, and so the keeper too.
        os.kill(int(job.stdout.readline()), signal.SIGTERM)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.communicate(timeout=PATIENCE) == (f"b'before' {32 * MIB}\n", "")
        assert job.returncode == 0


@pytest.mark.parametrize(
    "launch",
    ['"$0" -c "$1"', 'PYTHONPATH=/nowhere "$0" -c "$1"', 'cd /; exec "$0" -I -c "$1"'],
)
def test_python_is_reached_through_launch_scripts(launch):
    result = run([*RUN, "sh", "-c", launch, sys.executable, IS_PATCHED])
    assert (result.stdout, result.stderr) == ("ebbtide\n", "")


def test_nothing_is_patched_without_run():
    assert python("import ebbtide; " + IS_PATCHED).stdout == "multiprocessing\n"


@pytest.mark.parametrize("imports", ["sys", "sys, multiprocessing.pool, multiprocessing.queues"])
def test_no_framework_is_imported_for_the_program(imports):
    loaded = python(f"import {imports}; print(*sys.modules)", prefix=RUN).stdout.split()
    assert not {"numpy", "torch", "grain", "jax", "ray", "pyarrow"} & set(loaded)


def test_an_interpreter_without_ebbtide_is_undisturbed(tmp_path):
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path])
    other = [tmp_path / "bin" / "python", "-c", "import sys; print(sys.path, *sys.modules)"]
    result = run([*RUN, *other])
    assert result.stdout == run(other).stdout
    assert result.stderr.count("\n") == 1 and NOTICE in result.stderr


def test_a_daemonised_child_outlives_the_program_and_keeps_the_store(tmp_path):
    source = """
        import ebbtide, os, sys
        ref = ebbtide.put("kept")
        if os.fork() == 0:
            os.setsid()
            os.closerange(0, 1024)
            open(sys.argv[1]).read()
            with open(sys.argv[1], "w") as reply:
                print(ebbtide.get(ref), ebbtide.get(ebbtide.put("new", name="n")), file=reply)
            os._exit(0)
    """
    os.mkfifo(fifo := tmp_path / "fifo")
    python(source, fifo, prefix=RUN, timeout=PATIENCE)
    fifo.write_text("go")
    assert fifo.read_text() == "kept new\n"


def test_it_says_so_if_nothing_attached():
    result = run([*RUN, "sh", "-c", "echo out; exit 3"], check=False)
    assert (result.returncode, result.stdout) == (3, "out\n")
    assert result.stderr.count(NOTICE) == 1


def test_it_does_not_wait_for_the_exit_where_the_container_ends_with_the_program():
    with started([*boxed(), *RUN, "cat"]) as job:
        assert NOTICE in job.stderr.readline()
        assert job.communicate(timeout=PATIENCE) == ("", "")


def test_a_program_that_attached_twice_waits_for_one_answer_at_its_exit():
    name = uuid.uuid4().hex
    attach_again = "import _ebbtide_hooks; _ebbtide_hooks.attach()"
    as_program = ["sh", "-c", f'EBBTIDE_RUN={name} EBBTIDE_PROGRAM=$$ exec "$@"', "sh"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as watcher:
        watcher.bind(f"\0{name}")
        python(attach_again, prefix=as_program)
        watcher.shutdown(socket.SHUT_RD)
        letters = list(iter(lambda: watcher.recv(64), b""))
    assert letters.count(b"exiting") == 1


def test_a_program_that_uses_the_store_from_rust_counts_as_attached():
    binary = cargo_binary("--bin", "ebbtide")
    assert run([*RUN, binary, "put", "name", "-"], input="bytes").stderr == ""


def test_the_limit_applies_to_the_jobs_store():
    result = run([EBBTIDE, "run", "--limit", "64MiB", "--", EBBTIDE, "stats", "--json"])
    assert json.loads(result.stdout)["limit_bytes"] == 64 * MIB


def test_a_mistyped_limit_starts_nothing():
    result = run([EBBTIDE, "run", "--limit", "64MiBs", "--", "echo", "ran"], check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "64MiBs" in result.stderr


def test_a_served_store_is_used_if_the_environment_names_one(served):
    environment = {"EBBTIDE_SOCKET": str(served)}
    python("import ebbtide; ebbtide.put(7, name='left')", prefix=RUN, env=environment)
    assert ebbtide.connect(served).get("left") == 7
    both = run([EBBTIDE, "run", "--limit", "1G", "--", "true"], env=environment, check=False)
    assert both.returncode == 2 and "EBBTIDE_SOCKET" in both.stderr


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_nothing_is_left_after_the_job(tmp_path, ending):
    source = f"""
        import ebbtide, os
        ebbtide.put(bytes(1 << 24), name="named")
        print(ebbtide.connect().stats()["keeper_pid"], ebbtide.connect(), flush=True)
        {ending}
    """
    marker = uuid.uuid4().hex
    environment = {"MARKER": marker, "TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    words = python(source, prefix=RUN, env=environment, cwd=tmp_path, check=False).stdout.split()
    assert eventually(lambda: not is_running(words[0]) and not processes_with(marker), PATIENCE)
    with open("/proc/net/unix") as sockets:
        assert words[-1].rstrip(">") not in sockets.read()
    assert not list(tmp_path.iterdir())
