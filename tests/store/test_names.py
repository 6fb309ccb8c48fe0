"""Names hold objects until they are deleted, replaced or expired."""

import time

import pytest

from support import PATIENCE, eventually, python


def test_a_name_holds_its_object_until_it_is_deleted(store):
    store.put([1], name="b")
    store.put([2], name="a")
    assert store.names() == ["a", "b"] and "a" in store and store.get("b") == [1]
    store.delete("a")
    assert "a" not in store and store.stats()["objects"] == 1
    for use in [store.get, store.delete]:
        with pytest.raises(KeyError, match="a"):
            use("a")


def test_replacing_frees_the_old_object_unless_it_has_a_ref(store):
    first = store.put(1, name="name")
    store.put(2, name="name")
    store.put(3, name="name")
    assert (store.get(first), store.get("name"), store.stats()["objects"]) == (1, 3, 2)


def test_a_name_expires_and_a_replacement_has_its_own_ttl(store):
    store.put(1, name="renewed", ttl=0.2)
    store.put(1, name="renewed")
    store.put(1, name="distant", ttl=1e300)
    began = time.monotonic()
    ref = store.put(1, name="brief", ttl=0.3)
    assert eventually(lambda: "brief" not in store, PATIENCE)
    assert time.monotonic() - began > 0.29
    assert store.names() == ["distant", "renewed"] and store.get(ref) == 1


@pytest.mark.parametrize("timeout", [PATIENCE, None, float("inf")])
def test_get_waits_for_the_name(store, fork, timeout):
    fork(lambda: time.sleep(0.2) or store.put("late", name="name")).begin()
    assert store.get("name", timeout=timeout) == "late"


def test_get_gives_up_after_its_timeout(store):
    began = time.monotonic()
    with pytest.raises(KeyError):
        store.get("name", timeout=0.3)
    assert time.monotonic() - began >= 0.3


def test_a_name_that_is_being_replaced_is_never_missing(store, fork):
    def replace():
        while True:
            store.put(bytes(100), name="name")

    store.put(bytes(100), name="name")
    fork(replace).begin()
    assert all(store.get("name") == bytes(100) for _ in range(2000))


def test_a_name_outlasts_its_publisher_and_its_readers(served):
    environment = {"EBBTIDE_SOCKET": str(served), "PYTHONWARNINGS": "error"}
    read = "import ebbtide; print(ebbtide.get('name'))"
    sources = ["import ebbtide; ebbtide.put(b'same', name='name')", read, read]
    results = [python(source, env=environment) for source in sources]
    assert [result.stdout + result.stderr for result in results] == ["", "b'same'\n", "b'same'\n"]


def test_a_listing_may_be_longer_than_one_message(store):
    names = sorted([f"{number:é>500}" for number in range(300)] + ["\0", "a/../b", "x" * 1024])
    for name in names:
        store.put(None, name=name)
    assert store.names() == names
