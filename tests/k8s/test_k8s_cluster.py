"""A real API server accepts what we write, and the policy does there what `patch` does."""

import json
import re
import sys
from pathlib import Path

import pytest

from manifests import POD, RULE_CASES, container, core_kinds, dump, k8s, load, pod, spec
from support import PATIENCE, ROOT, boxed, eventually, need, need_modules, started

PROGRAMS = ROOT / ".venv" / "kubernetes" / "bin"
CLUSTER_WIDE = {"Namespace", "MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding"}


class Cluster:
    def __init__(self, relay):
        self.relay = relay

    def request(self, *request):
        print(json.dumps(request), file=self.relay.stdin, flush=True)
        line = self.relay.stdout.readline()
        assert line, self.relay.stderr.read()
        status, body = json.loads(line)
        assert status < 300, body
        return json.loads(body)

    def collection(self, document, namespace):
        version, kind = document["apiVersion"], document["kind"]
        scope = "" if kind in CLUSTER_WIDE else f"namespaces/{namespace}/"
        plural = re.sub("ys$", "ies", kind.lower() + "s")
        return f"/{'apis' if '/' in version else 'api'}/{version}/{scope}{plural}"

    def create(self, text, namespace="plain", query="fieldValidation=Strict"):
        """Sends the text as it is, so that the server's own parser reads it."""
        [document] = load(text)
        namespace = document["metadata"].get("namespace", namespace)
        return self.request("POST", f"{self.collection(document, namespace)}?{query}", text)

    def admit(self, document, namespace):
        """The pod spec that the server would store."""
        unused = document | {"metadata": document["metadata"] | {"name": "dry"}}
        return self.create(dump(unused), namespace, "dryRun=All")["spec"]


def documents_of(text):
    return re.split(r"^---\n", text, flags=re.MULTILINE)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need((PROGRAMS / "kube-apiserver").exists(), "the API server that `make kubernetes` installs")
    need_modules("cryptography")
    relay = Path(__file__).with_name("programs") / "cluster.py"
    with started(
        [*boxed(), sys.executable, relay, PROGRAMS, tmp_path_factory.mktemp("cluster")]
    ) as process:
        cluster = Cluster(process)
        for name, labels in [("plain", {}), ("labelled", {"ebbtide/shm": "enabled"})]:
            metadata = {"name": name, "labels": labels}
            cluster.create(dump({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))
        yield cluster


def test_the_patched_core_kinds_are_accepted(cluster):
    text = k8s("patch", "--size-limit", "1048577", text=dump(*core_kinds(spec()))).stdout
    stored = [json.dumps(cluster.create(document)) for document in documents_of(text)]
    assert len(stored) == len(core_kinds(spec()))
    for each in stored:
        assert '"mountPath": "/dev/shm"' in each
        assert '{"medium": "Memory", "sizeLimit": "1048577"}' in each


def test_our_daemon_set_and_example_pod_are_accepted(cluster):
    files = [ROOT / "packaging" / "kubernetes" / name for name in ["store.yaml", "pod.yaml"]]
    stored = [cluster.create(text) for file in files for text in documents_of(file.read_text())]
    assert [each["kind"] for each in stored] == ["Namespace", "ConfigMap", "DaemonSet", "Pod"]
    # The namespace's security level must admit the DaemonSet's pods too.
    cluster.admit(pod(stored[2]["spec"]["template"]["spec"]), "ebbtide")


def test_the_server_reads_aliases_and_merge_keys_as_we_do(cluster):
    text = POD + "  containers:\n  - &a\n    name: a\n    image: i\n  - <<: *a\n    name: b\n"
    stored = cluster.create(k8s("patch", text=text).stdout, query="dryRun=All")["spec"]
    assert [len(each["volumeMounts"]) for each in stored["containers"]] == [1, 1]

    # Why `patch` refuses a merge key below a list that it would replace.
    late = (
        POD + "  containers:\n  - &a {name: a, image: merged}\n  - {image: own, <<: *a, name: b}\n"
    )
    assert cluster.create(late, query="dryRun=All")["spec"]["containers"][1]["image"] == "merged"


def install_policy(cluster, options, probe):
    """Returns once the server acts on it, which `probe` must show."""
    for text in documents_of(k8s("policy", "--api-version", "v1beta1", *options).stdout):
        path = cluster.collection(*load(text), None) + "/ebbtide-shm"
        query = "?fieldManager=test&fieldValidation=Strict"
        cluster.request("PATCH", path + query, text, "application/apply-patch+yaml")
    [patched] = load(k8s("patch", *options, text=dump(probe)).stdout)
    wanted = cluster.admit(patched, "plain")
    assert eventually(lambda: cluster.admit(probe, "labelled") == wanted, PATIENCE)


@pytest.mark.parametrize(
    "options",
    [[], ["--container", "main", "--container", "setup", "--size-limit", "2G"]],
    ids=["defaults", "overrides"],
)
def test_the_policy_changes_pods_as_patch_does(cluster, options):
    install_policy(cluster, options, RULE_CASES["init"][0])
    crowd = pod(
        spec(
            *(container(f"c{n}", {"name": "v", "mountPath": "/shm"}) for n in range(50)),
            volumes=[{"name": "v"}],
        )
    )
    pods = {name: case[0] for name, case in RULE_CASES.items()} | {"crowd": crowd}
    patched = load(k8s("patch", *options, text=dump(*pods.values())).stdout)
    for (name, before), after in zip(pods.items(), patched, strict=True):
        wanted = cluster.admit(after, "plain")
        assert cluster.admit(before, "labelled") == wanted, name
        assert cluster.admit(after, "labelled") == wanted, name


def test_the_policy_leaves_other_namespaces_and_running_pods_alone(cluster):
    install_policy(cluster, [], pod(spec()))
    cluster.create(dump({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "late"}}))
    assert "volumes" not in cluster.create(dump(pod(spec())), "late")["spec"]

    def label(path):
        labels = {"metadata": {"labels": {"ebbtide/shm": "enabled"}}}
        return cluster.request("PATCH", path, json.dumps(labels), "application/merge-patch+json")

    label("/api/v1/namespaces/late")
    assert eventually(lambda: "volumes" in cluster.admit(pod(spec()), "late"), PATIENCE)
    assert "volumes" not in label("/api/v1/namespaces/late/pods/x")["spec"]
