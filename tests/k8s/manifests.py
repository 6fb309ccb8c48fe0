"""Manifests to patch, and the command that does it. PyYAML is the judge of what comes out."""

import copy

import yaml

from support import EBBTIDE, run

MOUNT = {"name": "dshm", "mountPath": "/dev/shm"}
VOLUME = {"name": "dshm", "emptyDir": {"medium": "Memory"}}
POD = "apiVersion: v1\nkind: Pod\nmetadata: {name: p}\nspec:\n"


def k8s(*arguments, text="", **options):
    """Runs `ebbtide k8s`, with no translation of line ends either way."""
    data = text if isinstance(text, bytes) else text.encode()
    result = run([EBBTIDE, "k8s", *arguments], input=data, text=False, **options)
    result.stderr = result.stderr.decode()
    if isinstance(text, str):
        result.stdout = result.stdout.decode()
    return result


def load(text):
    return list(yaml.load_all(text, yaml.CSafeLoader))


def dump(*documents):
    return yaml.dump_all(map(unshared, documents), Dumper=yaml.CSafeDumper, sort_keys=False)


def unshared(data):
    if isinstance(data, dict):
        return {key: unshared(value) for key, value in data.items()}
    return [unshared(item) for item in data] if isinstance(data, list) else data


def container(name="main", *mounts, **fields):
    return (
        {"name": name, "image": "busybox"}
        | ({"volumeMounts": [*mounts]} if mounts else {})
        | fields
    )


def spec(*containers, **fields):
    return {"containers": list(containers or [container()]), **fields}


def resource(api_version, kind, body, **metadata):
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": "x", **metadata},
        "spec": body,
    }


def pod(body, **metadata):
    return resource("v1", "Pod", body, **metadata)


def memory(name, **fields):
    return {"name": name, "emptyDir": {"medium": "Memory", **fields}}


def at(path, name="data"):
    return {"name": name, "mountPath": path}


def core_kinds(body):
    """Objects that an API server accepts, around one pod spec."""
    labels = {"app": "x"}
    template = {"metadata": {"labels": labels}, "spec": body}
    selecting = {"selector": {"matchLabels": labels}, "template": template}
    job = {"template": {"spec": {"restartPolicy": "Never"} | body}}
    return [
        pod(body),
        {
            "apiVersion": "v1",
            "kind": "PodTemplate",
            "metadata": {"name": "x"},
            "template": template,
        },
        resource("v1", "ReplicationController", {"selector": labels, "template": template}),
        *(
            resource("apps/v1", kind, selecting)
            for kind in ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"]
        ),
        resource("batch/v1", "Job", job),
        resource("batch/v1", "CronJob", {"schedule": "@daily", "jobTemplate": {"spec": job}}),
    ]


def _required(*terms, key="kubernetes.io/os"):
    terms = [
        {"matchExpressions": [{"key": key, "operator": "In", "values": values}]} for values in terms
    ]
    return {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}
        }
    }


SHARING = "nvidia.com/gpu.sharing-strategy"
SHARED_GPU = container(resources={"limits": {"nvidia.com/gpu.shared": "1"}})
SIDECARS = [container(name, restartPolicy="Always") for name in ["loader", "istio-proxy"]]
DATA = {"name": "data", "emptyDir": {}}
DISK = {"name": "dshm", "emptyDir": {}}
SHM_SPELLINGS = [
    "/dev/shm",
    "/dev/shm/",
    "//dev/shm",
    "/dev/./shm",
    "dev/shm",
    "/dev/x/../shm/.",
    "/../dev//shm",
]
NOT_SHM = ["/dev", "/dev/shm/x", "/tmp/shared-memory", "/dev/shm/..", "/x/dev/shm", "/dev/shm2"]

# Each has a pod, the containers that gain a mount, the volume's name, and words of the reason.
RULE_CASES = {
    "plain": (pod(spec()), ["main"], "dshm", ""),
    "two": (
        pod(spec(container("a"), container("b", at("/d")), volumes=[DATA])),
        ["a", "b"],
        "dshm",
        "",
    ),
    "one-has-it": (
        pod(spec(container("a", MOUNT), container("b"), volumes=[VOLUME])),
        ["b"],
        "dshm",
        "",
    ),
    "other-memory": (pod(spec(volumes=[memory("cache")])), ["main"], "dshm", ""),
    "reused": (pod(spec(volumes=[memory("dshm", sizeLimit="1Gi")])), ["main"], "dshm", ""),
    "taken": (pod(spec(volumes=[DISK])), ["main"], "dshm-2", ""),
    "taken-twice": (
        pod(spec(volumes=[{"name": "dshm-2", "secret": {"secretName": "s"}}, DISK])),
        ["main"],
        "dshm-3",
        "",
    ),
    "second-reused": (pod(spec(volumes=[DISK, memory("dshm-2")])), ["main"], "dshm-2", ""),
    "repeated-variable": (
        pod(spec(container(env=[{"name": "A", "value": "1"}] * 2))),
        ["main"],
        "dshm",
        "",
    ),
    "init": (pod(spec(initContainers=[container("setup")])), ["main"], "dshm", "init container"),
    "native-sidecars": (pod(spec(initContainers=SIDECARS)), ["main", "loader"], "dshm", "infra"),
    "sidecar-apart": (
        pod(spec(container("main", MOUNT), initContainers=SIDECARS, volumes=[VOLUME])),
        [],
        "",
        "no main container gains",
    ),
    "mps-node": (pod(spec(nodeSelector={SHARING: "mps"})), [], "", "MPS"),
    "mps-affinity": (pod(spec(affinity=_required(["mps"], key=SHARING))), [], "", "MPS"),
    "mps-variable": (
        pod(spec(container(env=[{"name": "CUDA_MPS_PIPE_DIRECTORY", "value": "/mps"}]))),
        [],
        "",
        "MPS",
    ),
    "shared-gpu": (pod(spec(SHARED_GPU)), [], "", "MPS"),
    "time-sliced": (
        pod(spec(SHARED_GPU, nodeSelector={SHARING: "time-slicing"})),
        ["main"],
        "dshm",
        "",
    ),
    "said-not-mps": (
        pod(spec(SHARED_GPU), annotations={"ebbtide/shm": "enabled"}),
        ["main"],
        "dshm",
        "",
    ),
    "sidecar": (
        pod(spec(container("istio-proxy"), container())),
        ["main"],
        "dshm",
        "infrastructure",
    ),
    "only-infrastructure": (pod(spec(container("pathways-worker"))), [], "", "infrastructure"),
    "host-ipc": (pod(spec(hostIPC=True)), [], "", "hostIPC"),
    "no-host-ipc": (pod(spec(hostIPC=False)), ["main"], "dshm", ""),
    "windows": (pod(spec(os={"name": "windows"})), [], "", "Windows"),
    "windows-node": (pod(spec(nodeSelector={"kubernetes.io/os": "windows"})), [], "", "Windows"),
    "windows-affinity": (pod(spec(affinity=_required(["windows"]))), [], "", "Windows"),
    "either-system": (pod(spec(affinity=_required(["windows"], ["linux"]))), ["main"], "dshm", ""),
    "linux": (
        pod(spec(os={"name": "linux"}, nodeSelector={"kubernetes.io/os": "linux"})),
        ["main"],
        "dshm",
        "",
    ),
    "opted-out": (pod(spec(), annotations={"ebbtide/shm": "disabled"}), [], "", "annotated"),
    "opted-in": (pod(spec(), annotations={"ebbtide/shm": "enabled"}), ["main"], "dshm", ""),
    **{
        f"at {path}": (
            pod(spec(container("main", at(path)), volumes=[memory("data")])),
            [],
            "",
            "already mounts",
        )
        for path in SHM_SPELLINGS
    },
    **{
        f"at {path}": (pod(spec(container("main", at(path)), volumes=[DATA])), ["main"], "dshm", "")
        for path in NOT_SHM
    },
}


def with_shm(body, names=None, volume=VOLUME):
    """The pod spec with the mount in the containers named, or else in all but init containers."""
    body = unshared(body)
    chosen = body["containers"]
    if names is not None:
        chosen = [c for c in chosen + body.get("initContainers", []) if c["name"] in names]
    for each in chosen:
        each["volumeMounts"] = [*(each.get("volumeMounts") or []), at("/dev/shm", volume["name"])]
    volumes = body.get("volumes") or []
    if chosen and volume["name"] not in [each["name"] for each in volumes]:
        body["volumes"] = [*volumes, copy.deepcopy(volume)]
    return body


def only_inserts(before, after):
    remaining = iter(after)
    return all(character in remaining for character in before)
