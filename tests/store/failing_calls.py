"""One system call of a real member or keeper fails. The outcome is success or a clear error that
another try gets past, and never a crash, a hang, a wrong byte or a leak.

Which call has which number depends on timing, so this runs only when it is named. It tries a few
calls of each kind, or with FAIL_EVERY_CALL=1 all.
"""

import collections
import contextlib
import os
import re
import signal
import traceback
from pathlib import Path

import pytest

import ebbtide
from actors import Cast
from patterns import is_pattern, pattern
from support import KIB, MIB, PATIENCE, cargo_binary, eventually, need, started, strace

# The calls that can fail for want of a resource, each with an error from its manual page.
ERRORS = {
    "EMFILE": "accept4 epoll_create1 eventfd2 memfd_create openat socket",
    "ENOMEM": "bind connect fstat getsockopt madvise mmap newfstatat ppoll recvmsg statx",
    "ENOSPC": "epoll_ctl fallocate ftruncate pwrite64",
    "EIO": "fstatfs pread64 read",
    "ENOBUFS": "sendmsg",
    "ENOLCK": "fcntl",
}
ERROR_OF = {call: error for error, calls in ERRORS.items() for call in calls.split()}
USUAL_PER_KIND = 2
TRIES = 3


def retried(action, *arguments, **options):
    for _ in range(TRIES - 1):
        with contextlib.suppress(ebbtide.Error):
            return action(*arguments, **options)
    return action(*arguments, **options)


def work(socket):
    """Goes down every path that makes a system call."""
    store = retried(ebbtide.connect, socket)
    sizes = [KIB, 3 * MIB, 100 * KIB, MIB, MIB, MIB, MIB]
    refs = [retried(store.put, pattern(seed, size)) for seed, size in enumerate(sizes)]
    for seed, ref in enumerate(refs):
        assert is_pattern(retried(store.get, ref), seed)
    assert retried(store.stats)["spilled_bytes"] > 0

    private = retried(store.get, refs[2], writable=True)
    private[:] = 0
    retried(store.get_or_put, "shared", lambda: pattern(7, 100 * KIB))
    view = retried(store.get, "shared")
    with contextlib.suppress(KeyError):
        retried(store.delete, "shared")

    queue = retried(ebbtide.Queue, store=store)
    retried(queue.put, pattern(8, 100 * KIB))
    received = retried(queue.get, timeout=PATIENCE)
    draft = retried(store.create, view.shape, view.dtype)
    draft.array[:] = pattern(9, 100 * KIB)
    in_a_child(store, view, [received, draft.array])
    assert is_pattern(retried(store.get, retried(draft.seal)), 9)

    retried(store.trim)
    assert is_pattern(view, 7) and is_pattern(received, 8)
    assert is_pattern(retried(store.get, refs[2]), 2) and not private.any()


def in_a_child(store, view, writable):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    try:
        for array in writable:
            array[:] = 0
        # A child for which no record could be had can only read what it inherits.
        with contextlib.suppress(ebbtide.Error):
            assert is_pattern(store.get(store.put(pattern(10, 100 * KIB))), 10)
        assert is_pattern(view, 7)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def work_when_resumed(socket):
    os.kill(os.getpid(), signal.SIGSTOP)
    work(socket)


def check_nothing_is_left(socket):
    store = retried(ebbtide.connect, socket)

    def is_empty():
        retried(store.trim)
        stats = retried(store.stats)
        return (stats["objects"], stats["members"]) == (0, 1) and stats["backed_bytes"] < MIB

    assert eventually(is_empty, PATIENCE / 2), store.stats()


def serve(directory):
    options = ["--socket", directory / "store.sock", "--limit", "6MiB", "--spill-dir", directory]
    return [cargo_binary("--bin", "ebbtide"), "serve", *options]


def with_a_traced_member(directory, tracer):
    with started(serve(directory)) as keeper, Cast() as cast:
        assert "serving at" in keeper.stderr.readline()
        member = cast.fork(work_when_resumed, directory / "store.sock").begin()
        os.waitpid(member.pid, os.WUNTRACED)
        with started([*tracer, "-p", member.pid]) as tracing:
            trace = directory / "trace"
            assert eventually(lambda: trace.exists() and "stopped" in trace.read_text(), PATIENCE)
            member.resume()
            member.result()
            member.kill()
            tracing.wait(PATIENCE)
        cast.fork(check_nothing_is_left, directory / "store.sock").finish()


def with_a_traced_keeper(directory, tracer):
    with started([*tracer, *serve(directory)]) as keeper, Cast() as cast:
        said = keeper.stderr.readline()
        try:
            assert "serving at" in said
            cast.fork(work, directory / "store.sock").finish()
        except (AssertionError, ebbtide.Error) as error:
            # It may fail to start, and must then say why. Once it has served, it must go on.
            if "accept4(" in (directory / "trace").read_text():
                raise
            keeper.wait(PATIENCE)
            said += keeper.stderr.read()
            assert keeper.returncode in (1, 2) and "os error" in said, (said, error)
            return
        cast.fork(check_nothing_is_left, directory / "store.sock").finish()


def calls_in(trace):
    """For each kind of call, the numbers at which a thread makes one of ebbtide's."""
    counts, numbers = collections.Counter(), collections.defaultdict(set)
    # strace counts for each thread, so a number that the dynamic loader has in one
    # thread is of no use in another.
    foreign, has_begun = collections.defaultdict(set), "execve(" not in trace
    for thread, call, rest in re.findall(r"^(\d+) +(\w+)\((.*)", trace, re.MULTILINE):
        counts[thread, call] += 1
        has_begun |= call == "socketpair"
        if not has_begun:
            foreign[call].add(counts[thread, call])
        elif call in ERROR_OF and not (call == "mmap" and "MAP_ANONYMOUS" in rest):
            numbers[call].add(counts[thread, call])
    return {call: sorted(ours) for call in numbers if (ours := numbers[call] - foreign[call])}


@pytest.mark.parametrize("scenario", [with_a_traced_member, with_a_traced_keeper])
def test_any_one_call_may_fail(scenario, tmp_path):
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    may_attach = os.geteuid() == 0 or not scope.exists() or scope.read_text() == "0\n"
    need(may_attach, "the right to trace a running process")

    def run(name, *options):
        (directory := tmp_path / name).mkdir()
        scenario(directory, strace("-f", "-o", directory / "trace", *options))
        return (directory / "trace").read_text()

    failures, injected = {}, 0
    for call, numbers in calls_in(run("whole")).items():
        stride = 1 if os.environ.get("FAIL_EVERY_CALL") else -(-len(numbers) // USUAL_PER_KIND)
        for number in numbers[::stride]:
            fault = f"inject={call}:error={ERROR_OF[call]}:when={number}"
            try:
                trace = run(f"{call}-{number}", "-e", f"trace=accept4,{call}", "-e", fault)
                injected += "(INJECTED)" in trace
            except Exception as error:
                failures[fault] = "".join(traceback.format_exception_only(error))
    print(f"{injected} runs had a call fail")
    assert not failures, "\n".join(f"{fault}: {why}" for fault, why in failures.items())
    assert injected > 10
