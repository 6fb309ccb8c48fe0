"""What root can see of a tenant that is not its own, and do to it."""

import json
import re

import pytest

import ebbtide
from nodes import UIDS
from patterns import is_pattern, pattern
from support import EBBTIDE, MIB, PATIENCE, eventually, run


def keep_one_object(node, tenant):
    store = node.join(tenant)
    store.put(pattern(1, 8 * MIB), name="kept")
    yield
    assert is_pattern(store.get("kept"), 1)


def check(node):
    return run([EBBTIDE, "serve", "--config", node.config, "--check"], check=False)


def test_root_lists_deletes_and_trims_but_reads_nothing(node, fork):
    def as_root(*words, **options):
        return run([EBBTIDE, *words, "--socket", node.socket("a")], **options)

    node.write("64MiB", more='retain = "forever"', a={})
    with node.running():
        fork(keep_one_object, node, "a").step()
        assert [entry["name"] for entry in json.loads(as_root("ls", "--json").stdout)] == ["kept"]
        assert "not among the uids" in as_root("get", "kept", check=False).stderr
        as_root("rm", "kept")
        assert json.loads(as_root("trim", "--json").stdout)["returned_bytes"] >= 8 * MIB
        assert node.stats("a")["backed_bytes"] < MIB


def test_statistics_count_who_waits_and_who_was_refused(node, fork):
    def client():
        store = node.join("a")
        store.put(bytes(6 * MIB), name="in the way")
        with pytest.raises(ebbtide.StoreFull):
            store.put(bytes(6 * MIB), timeout=0.3)
        yield
        store.put(bytes(6 * MIB), timeout=PATIENCE)

    def figures(tenant):
        stats = node.stats(tenant)
        return stats["reserve_bytes"], stats["waiters"], stats["refusals"]

    node.write("64MiB", a={"limit": "8MiB", "reserve": "4MiB"}, b={})
    with node.running():
        (actor := fork(client)).step()
        assert (figures("a"), figures("b")) == ((4 * MIB, 0, 1), (0, 0, 0))
        actor.begin()
        assert eventually(lambda: figures("a") == (4 * MIB, 1, 1), PATIENCE)
        top = run([EBBTIDE, "top"], env={"EBBTIDE_SOCKET": str(node.socket("a"))}).stdout
        assert re.search(r"\d a +4 MiB +[01] +1 +0\n", top), top
        run([EBBTIDE, "rm", "in the way", "--socket", node.socket("a")])
        actor.result()
        assert figures("a") == (4 * MIB, 0, 1)


@pytest.mark.parametrize(
    ("tenants", "why"),
    [
        ({"a": {"uids": [UIDS["c"]]}, "b": {}}, f"lost a uid ({UIDS['a']})"),
        ({"b": {}}, "no longer listed"),
    ],
)
def test_a_reload_that_would_lose_objects_has_to_be_meant(node, fork, tenants, why):
    node.write("64MiB", a={}, b={})
    with node.running():
        (actor := fork(keep_one_object, node, "a")).step()
        assert check(node).stdout.endswith("A reload would change nothing.\n")
        node.write("64MiB", **tenants)
        checked, said = check(node), node.reload()
        assert checked.returncode == 1 and "not reloaded" in said and "SIGUSR1" in said
        for words in checked.stdout, said:
            assert (
                "end the store of tenant a, which holds 1 object (8 MiB)" in words and why in words
            )
        actor.finish()
        assert "tenant a has ended" in node.reload(losing_objects=True)


def test_an_empty_store_ends_without_ado_and_a_dead_server_is_none(node):
    node.write("64MiB", a={}, b={})
    with node.running():
        node.write("64MiB", a={"limit": "8MiB"}, c={})
        checked = check(node)
        assert checked.returncode == 0 and checked.stdout.splitlines()[1:] == [
            "A reload would end the store of tenant b, which is empty: "
            "its socket is no longer listed.",
            "A reload would change the limit of tenant a from 64 MiB to 8 MiB.",
            "A reload would start an empty store for tenant c.",
        ]
        assert "tenant b has ended" in node.reload()
    assert node.socket("a").exists() and "reload" not in check(node).stdout
