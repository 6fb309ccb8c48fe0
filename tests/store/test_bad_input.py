"""Bad input gets a clear, typed error, changes nothing, and never stops the keeper."""

import contextlib
import os
import pickle
import random
import re
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ebbtide
from support import EBBTIDE, MIB, PATIENCE, keeper_of, need, python, run, serving

GREETING = b"EBBT" + struct.pack("<I", 2)
NOBODY = 65534


@contextlib.contextmanager
def unharmed(store):
    def contents():
        stats = store.stats()
        return store.names(), store.get("kept"), stats["objects"], stats["keeper_pid"]

    store.put("as it was", name="kept")
    before = contents()
    yield store
    assert contents() == before


@pytest.fixture
def store(served):
    with unharmed(ebbtide.connect(served)) as store:
        yield store


def test_all_errors_have_one_base_and_survive_pickling():
    for name in ["StoreFull", "ObjectGone", "StoreGone", "AccessDenied", "InvalidInput"]:
        error = pickle.loads(pickle.dumps(getattr(ebbtide, name)("why")))
        assert isinstance(error, ebbtide.Error) and repr(error) == f"{name}('why')"


def test_an_unpicklable_value(store):
    with pytest.raises(TypeError, match=r"cannot pickle '_thread\.lock'"):
        store.put([np.ones(MIB), store.put(1), threading.Lock()], name="kept")


def test_a_value_that_cannot_be_unpickled_raises_in_get(store):
    class Poison:
        def __reduce__(self):
            return int, ("poison",)

    with pytest.raises(ValueError, match="poison"):
        store.get(store.put([np.ones(9), Poison()]))


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: [array, array[1:]]])
@pytest.mark.parametrize("nbytes", [256 * MIB, 2**40, 2**63 - 1])
def test_a_value_beyond_the_limit(store, nbytes, wrap):
    with pytest.raises(ebbtide.StoreFull, match=r"cannot place .* limit \(256 MiB\)"):
        store.put(wrap(np.broadcast_to(np.uint8(0), nbytes)), name="kept", timeout=None)


@pytest.mark.parametrize(
    "options",
    [
        {"name": ""},
        {"name": "é" * 513},
        {"name": "\ud800"},
        {"name": "kept", "ttl": -1},
        {"name": "kept", "ttl": float("nan")},
        {"name": "kept", "timeout": -1},
        {"ttl": 5},
    ],
    ids=lambda options: ascii(options)[:40],
)
def test_bad_options(store, options):
    with pytest.raises(ValueError):
        store.put("changed", **options)


def test_arguments_of_the_wrong_type(store):
    for call in [
        lambda: store.put(1, name=b"kept"),
        lambda: store.put(1, name="kept", ttl="5s"),
        lambda: store.get(5),
        lambda: store.get([store.put(1)]),
        lambda: store.delete(None),
        lambda: ebbtide.connect(5),
        lambda: ebbtide.Queue("8", store=store),
        *(ebbtide.Ref, ebbtide.Store, ebbtide.Draft),
    ]:
        with pytest.raises(TypeError):
            call()
    assert 5 not in store and "" not in store


@pytest.mark.parametrize("limit", ["12MiBs", "", "lots", "1,5GiB", -1, 0, 512, 0.5, [1], 2**64])
def test_a_mistyped_limit(limit):
    with pytest.raises(ebbtide.InvalidInput, match=r"not a size|minimum of 1 MiB"):
        ebbtide.connect(limit=limit)


@pytest.mark.parametrize(
    ("limit", "nbytes"),
    [
        ("1.5GiB", 3 << 29),
        ("2 gb", 2 * 10**9),
        (np.int64(MIB), MIB),
        (1e9, 10**9),
        (2**64 - 1,) * 2,
    ],
)
def test_limits_as_people_write_them(limit, nbytes):
    store = ebbtide.connect(limit=limit)
    assert store.stats()["limit_bytes"] == nbytes and store.get(store.put(1)) == 1


def test_settings_that_make_no_sense(served):
    for options in [{"retain": "soon"}, {"retain": -1}, {"socket": served, "limit": "1G"}]:
        with pytest.raises(ebbtide.InvalidInput):
            ebbtide.connect(**options)


def test_a_missing_or_dead_store(tmp_path):
    with serving(tmp_path / "dead.sock"):
        pass
    (tmp_path / "file").touch()
    for name in ["missing.sock", "dead.sock", "file", "file/below", ""]:
        with pytest.raises(ebbtide.StoreGone, match=rf"no store at {tmp_path}.*ebbtide serve"):
            ebbtide.connect(tmp_path / name)


def test_a_keeper_that_cannot_be_started(tmp_path):
    environment = {"EBBTIDE_COMMAND": str(tmp_path / "missing")}
    result = python("import ebbtide; ebbtide.connect()", env=environment, check=False)
    assert "StoreGone: cannot start a keeper" in result.stderr


def test_a_ref_of_another_store(store):
    foreign = ebbtide.connect(limit="16MiB").put("foreign")
    for call in [lambda: store.get(foreign), lambda: store.put([foreign], name="kept")]:
        with pytest.raises(ebbtide.ObjectGone, match="another store"):
            call()


def test_a_ref_from_before_a_restart(tmp_path):
    with serving(path := tmp_path / "store.sock"):
        pickled = pickle.dumps(ebbtide.connect(path).put("old"))
    with serving(path), ebbtide.connect(path) as store:
        _same_slot = store.put("new")
        with pytest.raises(ebbtide.ObjectGone, match="another store"):
            store.get(pickle.loads(pickled))


def frame(body):
    return struct.pack("<I", len(body)) + body


HELLO, JOIN = frame(b"\0" + bytes(16)), frame(b"\1\0")


@contextlib.contextmanager
def dial(address, *handshake):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(PATIENCE)
        client.connect(str(address))
        assert client.recv(8) == GREETING
        for message in handshake:
            client.sendall(message)
            client.recv(4096)
        yield client


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", b"not ebbtide"),
        (b"EBBT" + struct.pack("<I", 999) + HELLO, b"protocol version 999"),
        (GREETING + struct.pack("<I", 2**32 - 1), b"exceeds the limit"),
        (GREETING + frame(b""), b"malformed"),
        (GREETING + frame(b"\xff" * 20), b"malformed"),
        (GREETING + JOIN, b"handshake"),
        (GREETING + HELLO + HELLO, b"one request at a time"),
    ],
    ids=lambda value: ascii(value)[2:20],
)
def test_a_bad_message_is_refused_with_its_reason(store, served, message, reason):
    with dial(served) as client:
        client.sendall(message)
        assert reason in client.recv(4096)
        assert client.recv(4096) == b""


def test_nonsense_from_a_member(store, served):
    dice = random.Random(0)
    for _ in range(1500):
        fields = dice.choices([0, 1, 2, 64, 127, 128, 255], k=dice.randrange(40))
        with dial(served, GREETING + HELLO, JOIN) as client:
            client.sendall(frame(bytes([dice.randrange(22), *fields])))
            client.shutdown(socket.SHUT_WR)
            client.recv(4096)


def test_clients_that_fall_silent_hold_nobody_up(store, served):
    with dial(served), dial(served) as partial:
        partial.sendall(GREETING + HELLO[:-1])
        assert ebbtide.connect(served).get("kept")


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (b"EBBT" + struct.pack("<I", 999), "protocol version 999"),
        (b"HTTP/1.1 400 Bad Request\r\n", "not ebbtide"),
        (GREETING + struct.pack("<I", 2**31), "exceeds the limit"),
        (GREETING + frame(b"\xff" * 20), "malformed"),
    ],
    ids=lambda value: ascii(value)[1:20],
)
def test_a_server_of_another_version_or_kind(tmp_path, monkeypatch, answer, reason):
    def respond():
        with server.accept()[0] as client:
            client.sendall(answer)

    monkeypatch.chdir(tmp_path)
    with (
        socket.create_server("mock", family=socket.AF_UNIX) as server,
        ThreadPoolExecutor() as pool,
    ):
        server.settimeout(PATIENCE)
        pool.submit(respond)
        with pytest.raises(ebbtide.ProtocolError, match=reason):
            ebbtide.connect("mock")


def abstract_name(store):
    return repr(store).split()[-1].rstrip(">")


def test_without_the_secret_a_private_store_gives_statistics_only():
    with unharmed(ebbtide.connect(limit="16MiB")) as store:
        name = abstract_name(store)
        assert "16 MiB" in run([EBBTIDE, "stats", "--socket", name]).stdout
        with pytest.raises(ebbtide.AccessDenied, match="statistics only"):
            ebbtide.connect(name)
        for join in [JOIN, frame(b"\1\1" + bytes(32))]:
            with dial("\0" + name[1:], GREETING + HELLO) as client:
                client.sendall(join)
                assert socket.recv_fds(client, 4096, 2)[1] == []
                client.sendall(frame(b"\x0d\4kept"))  # Request::Delete
                assert b"statistics only" in client.recv(4096)


def test_the_secret_is_not_on_the_keepers_command_line():
    store = ebbtide.connect(limit="16MiB")
    secret = re.search(b"[0-9a-f]{64}", store.__reduce__()[1][0])[0]
    with open(f"/proc/{keeper_of(store)}/cmdline", "rb") as command:
        assert secret not in command.read() + repr(store).encode()


def test_another_user_is_refused(store, served, fork):
    need(os.geteuid() == 0, "root, to act as another user")
    private = ebbtide.connect(limit="16MiB")
    with_secret = private.__reduce__()[1][0]
    directory = os.open(served.parent, os.O_PATH)

    def as_nobody():
        os.setuid(NOBODY)
        with pytest.raises(ebbtide.AccessDenied, match="may not open"):
            ebbtide.connect(served)
        yield
        with pytest.raises(ebbtide.AccessDenied, match="belongs to user 0"):
            ebbtide.connect(f"/proc/self/fd/{directory}/{served.name}")
        with pytest.raises(ebbtide.AccessDenied, match="belongs to user 0"):
            ebbtide._native.rejoin(bytes(8) + with_secret[8:])
        with dial("\0" + abstract_name(private)[1:]) as client:
            assert b"belongs to user 0" in client.recv(4096)

    stranger = fork(as_nobody)
    os.close(directory)
    stranger.step()
    # The keeper checks for itself, whatever the file's mode.
    served.parent.chmod(0o755)
    served.chmod(0o777)
    stranger.finish()
