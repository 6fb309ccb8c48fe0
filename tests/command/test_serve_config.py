"""`ebbtide serve --config`: checking the file, reloading it, stopping and starting again."""

import os
import pwd
import re
import socket

import pytest
from restarts import killed_then_started_twice

import ebbtide
from ebbtide import _native
from nodes import UIDS, become, fill
from patterns import is_pattern, pattern
from support import EBBTIDE, MIB, PATIENCE, eventually, run, started

GOOD = """\
limit = "64MiB"  # für alle

[tenants.vision]
socket = "vision/store.sock"
reserve = "16MiB"
limit = "48MiB"

[tenants.speech]
socket = "speech/store.sock"
reserve = 8388608
"""
SUMMARY = "vision (16 MiB to 48 MiB), speech (8 MiB to 64 MiB), sharing 40 MiB of 64 MiB"


def check(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return run([EBBTIDE, "serve", "--config", path, "--check"], check=False)


@pytest.mark.parametrize(
    "content",
    [
        GOOD,
        GOOD.encode("utf-8-sig"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("MiB", " mi").replace('"', "'").rstrip(),
    ],
    ids=["plain", "BOM", "CRLF", "retyped"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    result = check(path := tmp_path / "node.toml", content)
    assert (result.returncode, result.stdout) == (0, f"{path} is valid: {SUMMARY}\n")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (GOOD.encode("utf-16"), "Save it as UTF-8"),
        (GOOD.encode("latin-1"), "Save it as UTF-8"),
        (GOOD.replace("\n", "\r"), "carriage return"),
    ],
    ids=["UTF-16", "Latin-1", "CR"],
)
def test_what_is_not_toml_as_saved_is_refused_with_the_cause(tmp_path, content, cause):
    result = check(tmp_path / "node.toml", content)
    assert result.returncode == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ('reserve = "16', 'reserved = "16', 5, "unknown key `reserved`"),
        ("[tenants.speech]", "[tenant.speech]", 8, "unknown key `tenant`"),
        ("8388608", '"49MiB"', 10, "reserves add up to 65 MiB"),
        ("8388608", "8", 10, "add a unit"),
        ("8388608", "true", 10, "not boolean"),
        ("8388608", "-1", 10, "not a size"),
        ("8388608", "8MiB", 10, "quote"),
        (" 8388608", '\u00a0"8MiB"', 10, "no-break space"),
        ("8388608", "\u201c8MiB\u201d", 10, "curly quotes"),
        ("reserve = 8388608", "uids = []", 10, "must list user ids"),
        ("reserve = 8388608", 'uids = ["root", "-no one"]', 10, 'no user named "-no one"'),
        ("reserve = 8388608", "uids = [-1]", 10, "must list user ids"),
        ("8388608", '"25%"', 10, "A percentage is of the machine's memory"),
        ("speech/store", "./speech/../vision/store", 9, "duplicate socket: tenant vision"),
        ("speech/store", "~/store", 9, "leading `~`"),
        ('socket = "speech/store.sock"', "", 8, "missing key `socket`"),
        ("tenants.speech", "tenants.vision", 8, "duplicate key"),
        ("tenants.speech", 'tenants."\\u001b[2J"', 8, "a tenant's name"),
        ("48MiB", "8MiB", 5, "above the tenant's limit"),
        ("48MiB", "1GiB", 6, "above the store's"),
        ("64MiB", "64MiBs", 1, "not a size"),
        ('limit = "64MiB"', "", 1, "missing key `limit`"),
        (GOOD, 'limit = "1GiB"', 1, "no tenants"),
        (
            GOOD,
            'limit="2Mi"\ntenants.a={socket="a",reserve="2Mi"}\ntenants.b.socket="b"',
            3,
            "leave",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, old, new, line, cause):
    result = check(path := tmp_path / "node.toml", GOOD.replace(old, new))
    assert result.returncode == 2 and f"{path}, line {line}: " in result.stderr
    assert cause in result.stderr and "\x1b" not in result.stderr


def test_a_file_cannot_be_combined_with_flags_or_be_missing(tmp_path):
    (path := tmp_path / "node.toml").write_text(GOOD)
    for words in [
        ["--config", path, "--limit", "1GiB"],
        ["--config", path, "--socket", tmp_path / "s"],
        ["--check", "--socket", tmp_path / "s"],
        ["--config", tmp_path / "missing"],
        ["--config", "/dev/zero"],
        [],
    ]:
        assert run([EBBTIDE, "serve", *words], check=False, timeout=PATIENCE).returncode == 2


def test_settings_that_would_disappoint_get_a_warning(tmp_path):
    text = (
        'limit = "100TiB"\nspill.dir = "/dev/shm/not/yet"\ntenants.a = {socket="a", reserve="25%"}'
    )
    above, in_memory, share = check(tmp_path / "node.toml", text).stderr.splitlines()
    assert "above this machine's memory" in above and "is on a tmpfs" in in_memory
    assert "reserve of tenant a" in share and "not of the store's `limit`" in share
    assert not check(tmp_path / "node.toml", GOOD).stderr
    with started([EBBTIDE, "serve", "--socket", tmp_path / "s", "--limit", "100TiB"]) as server:
        assert "serving at" in server.stderr.readline()
        assert "above this machine's memory" in server.stderr.readline()


def test_run_fails_on_a_tenant_that_refuses_it_and_not_on_one_that_is_absent(node):
    def run_on(tenant):
        environment = {"EBBTIDE_SOCKET": str(node.socket(tenant))}
        return run([EBBTIDE, "run", "--", "echo", "ran"], env=environment, check=False)

    node.write("64MiB", a={})
    with node.running():
        refused, absent = run_on("a"), run_on("b")
    assert (refused.returncode, refused.stdout) == (1, "") and "uids" in refused.stderr
    assert (absent.returncode, absent.stdout) == (0, "ran\n")


def test_it_tells_systemd_when_its_sockets_are_ready_and_stops_cleanly(tmp_path):
    (path := tmp_path / "node.toml").write_text(GOOD)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0ebbtide-test-{os.getpid()}")
        manager.settimeout(PATIENCE)
        env = {"NOTIFY_SOCKET": f"@ebbtide-test-{os.getpid()}", "EBBTIDE_SOCKET": "ignored"}
        with started([EBBTIDE, "serve", "--config", path], env=env) as server:
            assert manager.recv(100) == b"READY=1"
            store = ebbtide.connect(tmp_path / "vision" / "store.sock")
            view = store.get(store.put(pattern(1, MIB)))
            server.terminate()
            assert server.wait(PATIENCE) == 0
    assert is_pattern(view, 1) and not list(tmp_path.glob("*/*"))
    with pytest.raises(ebbtide.StoreGone):
        store.put(1)


@pytest.mark.parametrize("step", ["bind", "renameat,renameat2", "memfd_create", "clone,clone3"])
def test_killed_half_started_and_then_started_twice_it_runs_once(tmp_path, step):
    (path := tmp_path / "node.toml").write_text(GOOD)
    serve = [EBBTIDE, "serve", "--config", path]
    with killed_then_started_twice(serve, step, when=2) as winner:
        sockets = list(tmp_path.glob("*/*"))
        assert [ebbtide.connect(each).stats()["keeper_pid"] for each in sockets] == [winner.pid] * 2


def test_a_server_without_privilege_serves_other_users(node, fork):
    def serve():
        become(UIDS["c"])
        _native.main(["ebbtide", "serve", "--config", str(node.config)], [])

    os.chown(node.directory, UIDS["c"], -1)
    node.write("64MiB", more='spill.dir = "spill"', a={"limit": "4MiB"}, b={})
    fork(serve).begin()
    assert eventually(node.socket("b").exists, PATIENCE)

    def overflow():
        store = node.join("a")
        refs = [store.put(pattern(seed, MIB)) for seed in range(8)]
        return all(is_pattern(store.get(ref), seed) for seed, ref in enumerate(refs))

    assert fork(overflow).step()
    with pytest.raises(ebbtide.AccessDenied, match="may not open"):
        fork(node.join, "a", UIDS["b"]).step()


def test_a_user_can_be_given_by_name(node, fork):
    def join(uid):
        return node.join("a", uid).names()

    node.write("64MiB", a={"uids": ["nobody", UIDS["a"]]})
    with node.running():
        assert fork(join, pwd.getpwnam("nobody").pw_uid).step() == []
        with pytest.raises(ebbtide.AccessDenied):
            fork(join, UIDS["b"]).step()


def test_after_a_kill_clients_connect_again(node, fork):
    def client():
        view = (store := node.join("a")).get(store.put(pattern(1, MIB), name="old"))
        yield
        with pytest.raises(ebbtide.StoreGone):
            store.names()
        assert ebbtide.connect(node.socket("a")).names() == [] and is_pattern(view, 1)

    node.write("64MiB", a={})
    with node.running(umask=0o077):
        (actor := fork(client)).step()
    with node.running():
        actor.finish()


def test_a_reload_changes_quotas_and_tenants_and_a_bad_one_nothing(node, fork):
    def capacity(tenant, *counts):
        store = node.join(tenant)
        store.put(b"kept", name="kept")
        for count in counts:
            yield len(fill(store, MIB - 4096, at_least=count)[0]), store.get("kept")

    node.write("64MiB", a={"limit": "8MiB"}, b={})
    with node.running():
        a, b = fork(capacity, "a", 7, 99, 99, 3), fork(capacity, "b", 62, 0)
        assert a.step() == (7, b"kept") and b.step()[0] >= 62

        node.write("128MiB", a={"limit": "100MiB"}, c={"reserve": "16MiB"})
        assert (
            "tenant b has ended" in node.reload(losing_objects=True)
            and not node.socket("b").exists()
        )
        assert a.step()[0] in [99, 100] and fork(capacity, "c", 0).step()[1] == b"kept"
        with pytest.raises(ebbtide.StoreGone):
            b.step()

        node.write("128MiB", a={"limit": "8MiB"}, b={}, c={"socket": str(node.config)})
        assert "not reloaded" in node.reload() and not node.socket("b").exists()
        node.write("128MiB", a={"limit": "8MiB", "colour": "red"})
        assert re.search("not reloaded.* line 7: unknown key", node.reload())
        assert a.step()[0] in [99, 100] and node.stats("c")["names"] == 1

        node.write("128MiB", more='retain = "forever"', a={"limit": "4MiB"})
        node.reload(losing_objects=True)
        # Until its keeper has taken the idle blocks back, a member can recycle them.
        assert eventually(lambda: node.stats("a")["backed_bytes"] <= 4 * MIB, PATIENCE)
        assert a.step() == (3, b"kept")


def test_a_user_who_is_dropped_from_a_tenant_sees_nothing_more_of_it(node, fork):
    def member(uid):
        store = node.join("a", uid)
        while True:
            yield store.put(1, name=str(uid)) and len(store.names())

    node.write("64MiB", a={})
    with node.running():
        first = fork(member, UIDS["a"])
        assert first.step() == 1
        node.write("64MiB", a={"uids": [UIDS["a"], UIDS["b"]]})
        node.reload()
        assert fork(member, UIDS["b"]).step() == 2
        node.write("64MiB", a={"uids": [UIDS["b"]]})
        assert "lost a uid" in node.reload(losing_objects=True)
        assert fork(member, UIDS["b"]).step() == 1
        with pytest.raises(ebbtide.StoreGone):
            first.step()
        with pytest.raises(ebbtide.AccessDenied):
            fork(member, UIDS["a"]).step()
