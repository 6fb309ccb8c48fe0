"""A job's processes share its store, however they are started."""

import sys

import pytest

import ebbtide
from support import PATIENCE, eventually, is_running, keeper_of, python, run, script

methods = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


def assert_prints(tmp_path, source, method, wanted):
    result = run([sys.executable, "-W", "error", script(tmp_path, source), method])
    assert (result.stdout, result.stderr) == (wanted + "\n", "")


@methods
def test_a_store_a_ref_and_a_queue_pass_to_children(tmp_path, method):
    source = """
        import ebbtide, multiprocessing, sys

        def child(store, ref, requests, replies):
            replies.put(store.put(store.get(ref) + requests.get()))

        if __name__ == "__main__":
            store = ebbtide.connect(limit="64MiB")
            requests, replies = ebbtide.Queue(store=store), ebbtide.Queue(1)
            requests.put(2)
            context = multiprocessing.get_context(sys.argv[1])
            process = context.Process(target=child, args=(store, store.put(40), requests, replies))
            process.start()
            del requests
            process.join()
            print(store.get(replies.get_nowait()), store.stats()["objects"])
    """
    assert_prints(tmp_path, source, method, "42 0")


@methods
@pytest.mark.parametrize("first_import", ["import ebbtide", ""], ids=["parent", "worker"])
def test_a_ref_from_a_pool_outlasts_its_worker(tmp_path, method, first_import):
    source = f"""
        import multiprocessing, sys
        {first_import}

        def work(number):
            import ebbtide
            ebbtide.put(number, name=str(number))
            return ebbtide.put([number])

        if __name__ == "__main__":
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                refs = pool.map(work, range(3), 1)
            pool.join()
            import ebbtide
            print(*map(ebbtide.get, refs), *ebbtide.connect().names())
    """
    assert_prints(tmp_path, source, method, "[0] [1] [2] 0 1 2")


@methods
@pytest.mark.parametrize("depth", [2, 4])
def test_any_descendant_may_be_the_first_to_need_the_store(tmp_path, method, depth):
    source = f"""
        import multiprocessing, sys, time

        def descend(depth):
            if depth == 0:
                import ebbtide
                ebbtide.put("from below", name="name")
                return
            context = multiprocessing.get_context(sys.argv[1])
            process = context.Process(target=descend, args=[depth - 1])
            process.start()
            process.join()

        if __name__ == "__main__":
            descend({depth})
            time.sleep(0.5)
            import ebbtide
            print(ebbtide.get("name"))
    """
    assert_prints(tmp_path, source, method, "from below")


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
    source = """
        import ebbtide, os, time
        stale = ebbtide.put(1)
        os.kill(ebbtide.connect().stats()["keeper_pid"], 9)
        try:
            while True:
                ebbtide.put(1)
        except ebbtide.StoreGone:
            ebbtide.connect()
        print(ebbtide.get(ebbtide.put(2)))
        ebbtide.get(stale)
    """
    result = python(source, check=False)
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
    source = """
        import ebbtide, threading, time
        queue, store = ebbtide.Queue(), ebbtide.connect()

        def produce():
            while True:
                store.put(bytes(1 << 21), name="busy")

        for work in [queue.get, lambda: store.get("never", timeout=None), produce]:
            threading.Thread(target=work, daemon=True).start()

        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        time.slow = SlowToGo()
        time.sleep(0.1)
    """
    assert python(source).stderr == ""


def test_a_daemon_stands_in_for_the_process_that_began_its_job():
    source = """
        import ebbtide, os, sys, time

        first = os.getpid()
        if os.fork():
            sys.exit()
        while os.getppid() == first:
            time.sleep(0.01)
        if not os.fork():
            ebbtide.put("kept", name="note")
            os._exit(0)
        os.wait()
        time.sleep(1.5)
        print(ebbtide.get("note"))
        """
    result = python(source)
    assert (result.stdout, result.stderr) == ("kept\n", "")
