"""Which containers get the mount, in each kind of object."""

import re

import pytest

from manifests import (
    DISK,
    MOUNT,
    RULE_CASES,
    VOLUME,
    at,
    container,
    core_kinds,
    dump,
    k8s,
    load,
    memory,
    pod,
    resource,
    spec,
    with_shm,
)


def patched(*documents, options=()):
    result = k8s("patch", *options, text=dump(*documents))
    return load(result.stdout), result.stderr


def test_the_rule_and_that_applying_it_twice_changes_nothing():
    pods = [
        each | {"metadata": each["metadata"] | {"name": name}}
        for name, (each, *_) in RULE_CASES.items()
    ]
    first = k8s("patch", text=dump(*pods))
    for (name, (before, gaining, volume, reason)), after in zip(
        RULE_CASES.items(), load(first.stdout), strict=True
    ):
        assert after["spec"] == with_shm(before["spec"], gaining, memory(volume)), name
        assert any(
            f"Pod/{name}: " in line and reason in line for line in first.stderr.splitlines()
        ), name
    assert k8s("patch", text=first.stdout).stdout == first.stdout


def custom_kinds(body):
    template = {"spec": body}
    jobs = {
        "replicatedJobs": [
            {"name": name, "template": {"spec": {"template": template}}} for name in "ab"
        ]
    }
    roles = {role: {"replicas": 1, "template": template} for role in ["Master", "Worker"]}
    return [
        {"apiVersion": "v1", "kind": "List", "items": [pod(body), resource("v1", "Service", {})]},
        {"apiVersion": "v1", "kind": "PodList", "items": [{"spec": body}]},
        resource("serving.knative.dev/v1", "Service", {"template": template}),
        resource("kubeflow.org/v1", "Notebook", {"template": template}),
        resource("jobset.x-k8s.io/v1alpha2", "JobSet", jobs),
        resource(
            "leaderworkerset.x-k8s.io/v1",
            "LeaderWorkerSet",
            {"leaderWorkerTemplate": {"leaderTemplate": template, "workerTemplate": template}},
        ),
        resource("kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": roles}),
        resource("kubeflow.org/v2beta1", "MPIJob", {"mpiReplicaSpecs": roles}),
        resource("trainer.kubeflow.org/v1alpha1", "TrainingRuntime", {"template": {"spec": jobs}}),
        resource(
            "trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime", {"template": {"spec": jobs}}
        ),
        resource("batch.volcano.sh/v1alpha1", "Job", {"tasks": [{"template": template}] * 2}),
        resource(
            "serving.kserve.io/v1beta1",
            "InferenceService",
            dict.fromkeys(["predictor", "transformer", "explainer"], body),
        ),
        resource("serving.kserve.io/v1alpha1", "ServingRuntime", body | {"workerSpec": body}),
        resource("example.com/v1", "Unheard", {"groups": [{"podTemplate": template}]}),
        resource("example.com/v1", "Wrapper", {"components": [{"template": pod(body)}]}),
    ]


@pytest.mark.parametrize("kinds", [core_kinds, custom_kinds])
def test_every_kind(kinds):
    assert patched(*kinds(spec()))[0] == kinds(with_shm(spec()))


def test_what_only_looks_like_a_workload_passes_through():
    template = {"spec": spec()}
    text = dump(
        resource(
            "kyverno.io/v1", "ClusterPolicy", {"rules": [{"pattern": {"template": template}}]}
        ),
        resource("monitoring.coreos.com/v1", "Prometheus", spec()),
        resource("example.com/v1", "Pod", spec()),
        resource("example.com/v1", "Ships", {"template": {"spec": {"containers": [20, 40]}}}),
        resource("example.com/v1", "Done", {}) | {"status": {"template": template}},
        {"apiVersion": "v1", "kind": "ConfigMap", "data": {"pod.yaml": dump(pod(spec()))}},
        {"template": template},
        ["a", "list"],
    )
    result = k8s("patch", text=text)
    named = re.findall(r": ([^:]*): not checked", result.stderr)
    assert (result.stdout, named) == (text, ["Prometheus/x", "Pod/x", "no kind"])
    assert k8s("patch", text="[a]").stderr == "<stdin>: left alone: it holds no workload\n"


RAY = {"headGroupSpec": {"template": {"spec": spec()}}}
SERVED = resource("serving.kserve.io/v1beta1", "InferenceService", {"predictor": {"model": {}}})


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        (resource("ray.io/v1", "RayCluster", RAY), "KubeRay"),
        (resource("ray.io/v1", "RayJob", {"rayClusterSpec": RAY}), "KubeRay"),
        (resource("ray.io/v1", "RayService", {"rayClusterConfig": RAY}), "KubeRay"),
        (
            resource("example.com/v1", "Wrapper", [resource("ray.io/v1", "RayCluster", RAY)]),
            "KubeRay",
        ),
        (
            resource(
                "trainer.kubeflow.org/v1alpha1", "TrainJob", {"runtimeRef": {"name": "torch"}}
            ),
            "ClusterTrainingRuntime torch",
        ),
        (SERVED, "ServingRuntime"),
        (
            resource(
                "batch/v1",
                "Job",
                {"template": {"spec": spec()}},
                annotations={"ebbtide/shm": "disabled"},
            ),
            "annotated",
        ),
    ],
)
def test_a_skipped_object_says_why(document, reason):
    documents, account = patched(document)
    assert documents == [document]
    assert reason in account


def test_a_claim_template_takes_a_name():
    def stateful(body):
        claims = [{"metadata": {"name": "dshm"}}]
        return resource(
            "apps/v1", "StatefulSet", {"template": {"spec": body}, "volumeClaimTemplates": claims}
        )

    assert patched(stateful(spec()))[0] == [stateful(with_shm(spec(), volume=memory("dshm-2")))]


def workflow(*templates, **fields):
    return resource("argoproj.io/v1alpha1", "Workflow", {"templates": list(templates), **fields})


def test_argo_templates():
    def templates(mounts, volumes):
        step = {"image": "busybox", **mounts}
        return [
            {"container": step, **volumes},
            {"script": step, **volumes},
            {"containerSet": {"containers": [{"name": "a", **step}]}, **volumes},
            {"steps": [[{"inline": {"container": step, **volumes}}]]},
            {"containerSet": {"containers": [container()], "volumeMounts": [at("/dev/shm")]}},
            {"container": {"image": "nanoserver"}, "nodeSelector": {"kubernetes.io/os": "windows"}},
        ]

    before, mounts = templates({}, {}), {"volumeMounts": [MOUNT]}
    renamed = templates(
        {"volumeMounts": [at("/dev/shm", "dshm-2")]}, {"volumes": [memory("dshm-2")]}
    )
    assert patched(
        workflow(*before), workflow(*before, volumes=[VOLUME]), workflow(*before, volumes=[DISK])
    )[0] == [
        workflow(*templates(mounts, {"volumes": [VOLUME]})),
        workflow(*templates(mounts, {}), volumes=[VOLUME]),
        workflow(*renamed, volumes=[DISK]),
    ]


def test_options_override_the_defaults():
    body = spec(container(), container("istio-proxy"), initContainers=[container("setup")])
    options = ["--container", "istio-proxy", "--container", "setup", "--size-limit", "1.5GiB"]
    documents, _ = patched(pod(body), pod(body | {"hostIPC": True}), options=options)
    wanted = with_shm(body, ["istio-proxy", "setup"], memory("dshm", sizeLimit="1536Mi"))
    assert documents == [pod(wanted), pod(body | {"hostIPC": True})]

    [served], _ = patched(SERVED, options=["--container", "kserve-container"])
    assert served["spec"]["predictor"] == {"model": {"volumeMounts": [MOUNT]}, "volumes": [VOLUME]}


def test_a_size_limit_that_cannot_hold_is_pointed_out():
    small = pod(spec(container(resources={"limits": {"memory": "1Gi"}})))
    _, account = patched(small, pod(spec(volumes=[VOLUME])), options=["--size-limit", "2Gi"])
    assert "above the memory limit of 1 GiB" in account
    assert "volume dshm is already there" in account
