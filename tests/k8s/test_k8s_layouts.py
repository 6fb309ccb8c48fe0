"""Properties of `patch` over generated layouts."""

import os
import re
from random import Random

import pytest

from ebbtide import _native
from layouts import Layout, SharedDict, SharedList
from manifests import DATA, at, container, load, only_inserts, pod, resource, with_shm

SCRIPTS = ["run\n", "a: [b\n  # no comment\n\n- é\n", "kept\n\n\n", "x\n   \n", "trailing  \n"]
EXAMPLES = int(os.environ.get("LAYOUT_EXAMPLES", 400))


def for_each_seed(check):
    """The same examples on every machine, and in every run."""

    def test(patch):
        for seed in range(EXAMPLES):
            try:
                check(patch, Random(seed))
            except Exception as error:
                error.add_note(f"with seed {seed}")
                raise

    return test


@pytest.fixture
def patch(tmp_path, capfd):
    """Runs the command in this process, which is what lets there be many examples."""

    def patch(data):
        path = tmp_path / "in.yaml"
        path.write_bytes(data)
        status = _native.main(["ebbtide", "k8s", "patch", "--in-place", str(path)], [])
        return status, path.read_bytes(), capfd.readouterr().err

    return patch


def shuffled(random, mapping):
    return type(mapping)(random.sample(list(mapping.items()), len(mapping)))


def maybe_list(random, key, item):
    fields = shuffled(
        random, item | ({"note": random.choice(SCRIPTS)} if random.random() < 0.3 else {})
    )
    return random.choice(
        [{}, {}, {key: None}, {key: []}, {key: [fields]}, {key: [dict(item), fields]}]
    )


def workload(random, containers, **fields):
    body = {"containers": containers, **fields} | maybe_list(random, "volumes", {"name": "data"})
    body = shuffled(random, body)
    template = shuffled(random, {"metadata": {"labels": {"app": "x"}}, "spec": body})
    return shuffled(
        random, random.choice([pod(body), resource("batch/v1", "Job", {"template": template})])
    )


def any_container(random, name):
    fields = random.choice(
        [
            {},
            {"args": ["-c", random.choice(SCRIPTS)]},
            {"env": None},
            {"args": random.choice([[None], ["a", None, None], [[None]]])},
            {"ports": [{"port": 80}]},
        ]
    )
    return shuffled(
        random, container(name, **fields, **maybe_list(random, "volumeMounts", at("/data")))
    )


def pod_spec(document):
    return document["spec"].get("template", document)["spec"]


def in_any_order(body):
    """A new item goes first where a block scalar ends the file."""
    for holder, key in [
        (body, "volumes"),
        *((each, "volumeMounts") for each in body["containers"]),
    ]:
        holder.get(key, []).sort(key=lambda item: item["name"] == "dshm")
    return body


def assert_patched(before, after):
    for old, new in zip(load(before), load(after), strict=True):
        if old is not None:
            assert in_any_order(pod_spec(new)) == with_shm(pod_spec(old))
            pod_spec(old).clear()
            pod_spec(new).clear()
        assert old == new
    encoding = "utf-16" if before.startswith(b"\xff\xfe") else "utf-8"
    old, new = before.decode(encoding), after.decode(encoding)
    assert only_inserts(old.replace("null", ""), new)
    assert set(re.findall("\r\n|\r|\n", new)) <= set(re.findall("\r\n|\r|\n", old))


@for_each_seed
def test_any_layout_gets_exactly_the_intended_data(patch, random):
    def containers():
        return [any_container(random, f"c{number}") for number in range(random.randint(1, 3))]

    before = Layout(random).file(
        [workload(random, containers()) for _ in range(random.randint(1, 2))]
    )
    status, after, account = patch(before)
    assert status == 0, (account, before)
    assert_patched(before, after)
    assert patch(after)[:2] == (0, after)


@for_each_seed
def test_shared_data_is_patched_correctly_or_refused_at_an_alias(patch, random):
    base, mounts = SharedDict(any_container(random, "base")), SharedList([at("/data")])

    def sharing(name):
        own = any_container(random, name)
        return random.choice([own, own | {"volumeMounts": mounts}, {"<<": base} | own])

    fields = random.choice([{}, {"initContainers": [sharing("setup")]}])
    document = workload(random, [base, sharing("a"), sharing("b")], **fields)
    layout = Layout(random)
    before = layout.block(document, 0).encode()
    status, after, account = patch(before)
    if status == 0:
        assert_patched(before, after)
    else:
        assert (status, after) == (2, before)
        assert fields, (
            f"containers that all want the mount can share it: {account}{before.decode()}"
        )
        line = int(re.search(r"in\.yaml:(\d+): this alias", account)[1])
        assert b"*a" in before.splitlines()[line - 1]


@for_each_seed
def test_a_damaged_file_is_patched_or_refused_with_a_line(patch, random):
    text = Layout(random).document(workload(random, [any_container(random, "a")], extra=[DATA]))
    for _ in range(random.randint(1, 3)):
        cut = random.randrange(len(text))
        junk = random.choice(
            [*"{}[],:-?&*!|>'\"#\t\n\r é\ufeff", "", "<<: ", "---\n", "...\n", "!!map "]
        )
        text = text[:cut] + junk + text[cut + random.choice([0, 0, 1, 5]) :] or "x"
    status, after, account = patch(text.encode())
    if status == 0:
        assert patch(after)[:2] == (0, after)
    else:
        assert (status, after) == (2, text.encode())
        assert re.search(r"in\.yaml:\d+: ", account)
