"""`ebbtide.k8s.ensure_shm`."""

import copy
import datetime
import json
import logging
import sys
from pathlib import Path

import pytest

import ebbtide
from ebbtide.k8s import ensure_shm
from manifests import MOUNT, RULE_CASES, VOLUME, container, core_kinds, memory, pod, spec, with_shm
from support import boxed, need, need_modules, python


@pytest.mark.parametrize("name", RULE_CASES)
def test_a_dict_is_patched_in_a_copy(name, caplog):
    manifest, gaining, volume, reason = RULE_CASES[name]
    before = copy.deepcopy(manifest)
    with caplog.at_level(logging.INFO, "ebbtide.k8s"):
        patched = ensure_shm(manifest)
    assert patched == manifest | {"spec": with_shm(manifest["spec"], gaining, memory(volume))}
    assert reason in caplog.text
    assert ensure_shm(patched) == patched
    patched["metadata"].clear()
    assert manifest == before


def test_lists_and_parts_of_objects():
    def parts(body):
        return [body, {"spec": body}, {"spec": {"template": {"spec": body}}}, *core_kinds(body)]

    assert ensure_shm(parts(spec())) == parts(with_shm(spec()))


def test_what_is_shared_changes_only_where_it_should():
    shared = container(volumeMounts=[], started=datetime.date.min, ports=({80: 1.5},))
    patched = ensure_shm({"containers": (shared,), "initContainers": [shared]})
    assert patched == {
        "containers": (shared | {"volumeMounts": [MOUNT]},),
        "initContainers": [shared],
        "volumes": [VOLUME],
    }


def test_options():
    body = spec(container("a"), container("b"))
    wanted = with_shm(body, ["b"], memory("dshm", sizeLimit="1Gi"))
    assert ensure_shm(body, containers="b", size_limit=1 << 30) == wanted
    assert ensure_shm(body, containers=["b"], size_limit="1GiB") == wanted


def test_client_models():
    need_modules("kubernetes")
    from kubernetes import client

    main = client.V1Container(name="main", image="busybox")
    template = client.V1PodTemplateSpec(
        spec=client.V1PodSpec(containers=[main], init_containers=[main])
    )
    job = client.V1Job(spec=client.V1JobSpec(template=template))
    patched = ensure_shm(job, size_limit="2Gi")
    body = patched.spec.template.spec
    assert body.containers[0].volume_mounts == [
        client.V1VolumeMount(name="dshm", mount_path="/dev/shm")
    ]
    assert body.volumes[0].empty_dir == client.V1EmptyDirVolumeSource(
        medium="Memory", size_limit="2Gi"
    )
    assert body.init_containers == [main] and main.volume_mounts is None
    assert ensure_shm(patched) == patched

    custom = {"apiVersion": "example.com/v1", "kind": "Custom", "spec": {"template": template}}
    assert ensure_shm(custom, size_limit="2Gi")["spec"]["template"] == patched.spec.template
    on_host = client.V1Pod(spec=client.V1PodSpec(containers=[main], host_ipc=True))
    assert ensure_shm(on_host) == on_host
    with pytest.raises(ebbtide.InvalidInput, match="pass the model itself"):
        ensure_shm(job.to_dict())


def test_bad_arguments():
    circle = pod(spec())
    circle["status"] = circle
    for manifest, options, words in [
        (pod(spec(volumes={})), {}, r"manifest\.spec\.volumes: `volumes` must be a list"),
        (pod(spec()), {"containers": ["mian"]}, "no workload has a container named"),
        (pod(spec()), {"size_limit": "lots"}, "not a size"),
        (circle, {}, "contains itself"),
    ]:
        with pytest.raises(ebbtide.InvalidInput, match=words):
            ensure_shm(manifest, **options)
    with pytest.raises(TypeError, match="not str"):
        ensure_shm("kind: Pod")


def test_it_is_imported_only_when_used():
    program = """
        import sys, ebbtide
        assert "ebbtide.k8s" not in sys.modules
        assert ebbtide.k8s.ensure_shm({}) == {}
        assert not {"kubernetes", "yaml"} & set(sys.modules)
    """
    python(program)


def test_a_pathways_jobset_gains_the_mount_only_in_the_users_container():
    pathways = Path(sys.prefix) / "pathways"
    need(pathways.exists(), "pathwaysutils, which `make test` installs")
    program = """
        import json
        from pathwaysutils.experimental.gke.jobset import PathwaysJobSet
        from ebbtide.k8s import ensure_shm

        jobset = PathwaysJobSet("train", "default", "gs://bucket", "v5e", "4x4", num_slices=2)
        jobset.add_user_workload("trainer:1", "python train.py").add_colocated_python("side:1")
        print(json.dumps([jobset.to_dict(), ensure_shm(jobset.to_dict())]))
    """
    result = python(program, prefix=boxed(), env={"PYTHONPATH": str(pathways)})
    wanted, patched = json.loads(result.stdout)
    head, workers = wanted["spec"]["replicatedJobs"]
    assert (head["name"], workers["name"]) == ("pathways-head", "pathways-worker")
    template = head["template"]["spec"]["template"]
    template["spec"] = with_shm(template["spec"], ["user-workload"])
    assert patched == wanted
    assert json.dumps(patched).count("/dev/shm") == 1
