"""The DaemonSet and the example pod, run as far as they can be without a kubelet."""

import os
import shutil
import sys
import tomllib

from manifests import k8s, load
from nodes import new_node
from support import EBBTIDE, PATIENCE, ROOT, boxed, eventually, need, run, started

PACKAGING = ROOT / "packaging" / "kubernetes"
_, CONFIG, DAEMON_SET = load((PACKAGING / "store.yaml").read_text())
[POD] = load((PACKAGING / "pod.yaml").read_text())

# It changes user only after its first use of ebbtide, as Python may be out of that user's reach.
JOB = """
import os, sys, ebbtide, numpy
with ebbtide.connect(limit="1MiB") as private:
    private.get(private.put(numpy.ones(1)))
os.setuid(int(sys.argv[1]))
store = ebbtide.connect()
print(store.stats()["tenant"], store.get(store.put(numpy.ones(1 << 20))).sum())
"""


def mounts(body):
    """Each mount of the one container, with its volume."""
    [container] = body["containers"]
    volumes = {volume["name"]: volume for volume in body["volumes"]}
    return [(mount, volumes[mount["name"]]) for mount in container["volumeMounts"]]


def test_they_pass_our_own_checks(tmp_path):
    k8s("check", PACKAGING)
    [(name, text)] = CONFIG["data"].items()
    (tmp_path / name).write_text(text)
    run([EBBTIDE, "serve", "--config", tmp_path / name, "--check"])


def test_the_image_has_this_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    [container] = DAEMON_SET["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"ebbtide:{version}"
    assert f"-t {container['image']} " in (PACKAGING.parent / "Dockerfile").read_text()


def test_the_example_pod_reaches_its_tenant():
    """Each has its own processes, mounts and network, and every path is moved below `root`."""
    need(shutil.which("setpriv"), "setpriv")
    with new_node() as node:
        root = str(node.directory)

        def moved(words):
            return [root + word if word.startswith("/") else word for word in words]

        daemon = DAEMON_SET["spec"]["template"]["spec"]
        for mount, volume in mounts(daemon):
            os.makedirs(root + mount["mountPath"])
            if "hostPath" in volume:
                assert volume["hostPath"]["path"] == mount["mountPath"]
                continue
            assert volume["configMap"]["name"] == CONFIG["metadata"]["name"]
            for name, text in CONFIG["data"].items():
                with open(f"{root}{mount['mountPath']}/{name}", "w") as file:
                    file.write(text.replace('= "/', f'= "{root}/'))

        [store] = daemon["containers"]
        powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
        probe = [*powerless, EBBTIDE, *moved(store["readinessProbe"]["exec"]["command"][1:])]
        with started([*boxed(), *powerless, EBBTIDE, *moved(store["args"])]):
            assert eventually(lambda: run(probe, check=False).returncode == 0, PATIENCE)

            [(mount, volume)] = [each for each in mounts(POD["spec"]) if "hostPath" in each[1]]
            paths = moved([volume["hostPath"]["path"], mount["mountPath"]])
            bind = ["sh", "-c", 'mount --bind -o ro "$0" "$1" && shift && exec "$@"', *paths]
            [variable] = POD["spec"]["containers"][0]["env"]
            job = [*boxed(), *bind, sys.executable, "-c", JOB]
            options = {"env": {variable["name"]: root + variable["value"]}}
            uid = POD["spec"]["securityContext"]["runAsUser"]
            assert run([*job, uid], **options).stdout == "vision 1048576.0\n"
            assert "AccessDenied" in run([*job, uid + 1], check=False, **options).stderr
