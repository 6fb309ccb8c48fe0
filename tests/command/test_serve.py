"""`ebbtide serve`: one store at a path, with nothing to clean up by hand."""

import signal
import stat

import pytest
from restarts import killed_then_started_twice

import ebbtide
from support import EBBTIDE, PATIENCE, python, run, serving


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_views_stay_valid(tmp_path, number):
    with serving(path := tmp_path / "made" / "store.sock") as server:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        store = ebbtide.connect(path)
        view = store.get(store.create(9).seal())
        before = view.tobytes()
        server.send_signal(number)
        assert server.wait(PATIENCE) == 0
        (said,) = server.stderr.readlines()
        assert "the store has stopped" in said
    assert not list(path.parent.iterdir()) and view.tobytes() == before
    with pytest.raises(ebbtide.StoreGone):
        store.put(1)


def test_a_closed_terminal_does_not_stop_it(tmp_path):
    with serving(path := tmp_path / "store.sock") as server:
        server.send_signal(signal.SIGHUP)
        assert ebbtide.connect(path).names() == []


STEPS = ["flock", "unlinkat", "bind", "listen", "fchmodat", "renameat,renameat2", "memfd_create"]


@pytest.mark.parametrize("step", [*STEPS, "ftruncate", "epoll_ctl"])
def test_killed_at_any_step_and_then_started_twice_it_runs_once(tmp_path, step):
    serve = [EBBTIDE, "serve", "--socket", path := tmp_path / "store.sock"]
    with killed_then_started_twice(serve, step) as winner:
        assert ebbtide.connect(path).stats()["keeper_pid"] == winner.pid
        assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("relative", ["d" * 200 + "/store.sock", "s" * 200, "a b/é\n"])
def test_any_path_will_do(tmp_path, relative):
    with serving(path := tmp_path / relative):
        ebbtide.connect(path).put(b"value", name="name")
        assert run([EBBTIDE, "get", "name", "--socket", relative], cwd=tmp_path).stdout == "value"


def test_a_private_store_does_not_care_how_long_tmpdir_is(tmp_path):
    (long := tmp_path / ("d" * 200)).mkdir()
    source = "import ebbtide; print(ebbtide.get(ebbtide.put(1)))"
    for prefix in [[], [EBBTIDE, "run", "--"]]:
        assert python(source, prefix=prefix, env={"TMPDIR": str(long)}).stdout == "1\n"


def test_it_never_replaces_what_is_not_a_socket(tmp_path):
    (file := tmp_path / "file").write_text("precious")
    (link := tmp_path / "link").symlink_to(file)
    for path in [file, link, tmp_path, file / "below"]:
        result = run([EBBTIDE, "serve", "--socket", path], check=False, timeout=PATIENCE)
        assert result.returncode == 2 and "cannot serve at" in result.stderr
    assert link.read_text() == "precious"


@pytest.mark.parametrize("setting", ["--limit=2GiBs", "--limit=-1", "--limit=512", "--retain=soon"])
def test_a_mistyped_setting_starts_nothing(tmp_path, setting):
    result = run([EBBTIDE, "serve", "--socket", tmp_path / "a" / "s", setting], check=False)
    assert result.returncode == 2 and setting.partition("=")[2] in result.stderr
    assert not list(tmp_path.iterdir())
