"""`EBBTIDE_LOG`, and what keepers say."""

import re
import signal
import socket

import pytest

import ebbtide
from support import EBBTIDE, MIB, PATIENCE, eventually, python, serving, started, strace

LINE = r"\d{4}-\d\d-\d\dT[\d:.]+Z (INFO|WARN|ERROR) ebbtide\[\d+\]: .*"
PUT = "import ebbtide; ebbtide.put(1)"


def talk_nonsense(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
        client.sendall(b"GET / HTTP/1.0\r\n")
        while client.recv(4096):
            pass


def test_a_server_logs_its_troubles_with_times_and_without_a_flood(tmp_path):
    path = tmp_path / "store\x1b\n.sock"
    command = [EBBTIDE, "serve", "--socket", path, "--limit", "4MiB", "--spill-dir", tmp_path]
    no_space = strace("-f", "-D", "-o", tmp_path / "trace", "--inject=pwrite64:error=ENOSPC")
    with started([*no_space, *command]) as server:
        log = server.stderr.readline()
        for _ in range(100):
            talk_nonsense(path)
        store = ebbtide.connect(path)
        _ref = store.put(bytes(3 * MIB))
        with pytest.raises(ebbtide.StoreFull):
            store.put(bytes(3 * MIB), timeout=0)
        stats = store.stats()
        assert stats["spill_errors"] > 0 and stats["refusals"] == 101
        server.send_signal(signal.SIGTERM)
        log += server.stderr.read()
    assert all(re.fullmatch(LINE, line) for line in log.splitlines()) and "\x1b" not in log
    for news in ["serving at", "cannot write its spill file", "limit (4 MiB)", "has stopped"]:
        assert news in log
    assert 0 < log.count("refused a client") < 50


def test_a_log_that_nobody_reads_does_not_stop_the_store(tmp_path):
    with serving(path := tmp_path / "store.sock") as server:
        with open(f"/proc/{server.pid}/fd/2", "wb", buffering=0) as pipe:
            pipe.write(bytes(64 << 10))
        talk_nonsense(path)
        assert ebbtide.connect(path).names() == []


def test_a_private_keeper_logs_where_it_is_told(tmp_path):
    assert python(PUT).stderr == ""
    said = python(PUT, env={"EBBTIDE_LOG": "info"}).stderr
    assert "keeping a private store" in said and "has stopped" in said
    assert python(PUT, env={"EBBTIDE_LOG": "INFO:job.log"}, cwd=tmp_path).stderr == ""
    assert eventually(lambda: "has stopped" in (tmp_path / "job.log").read_text(), PATIENCE)


@pytest.mark.parametrize(
    ("value", "cause"), [("loud", "must be off, error"), ("info:/no/such/log", "cannot write")]
)
def test_a_bad_value_is_named_and_stops_nothing(value, cause):
    assert cause in python(PUT, env={"EBBTIDE_LOG": value}).stderr
