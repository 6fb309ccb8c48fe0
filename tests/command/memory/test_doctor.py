"""`ebbtide doctor`, in containers that are too small in one way or another."""

import json
import os
import resource

from support import EBBTIDE, boxed, need, need_modules, run


def doctor(shm="8g", before="true", **options):
    command = [*boxed(shm), "sh", "-c", f'{before} && exec "$0" doctor --json', EBBTIDE]
    result = run(command, check=False, **options)
    report = json.loads(result.stdout)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert result.returncode == bool({"warn", "fail"} & set(statuses.values()))
    return statuses, report["fixes"]


def test_a_roomy_container_needs_no_fix():
    statuses, fixes = doctor()
    assert statuses.pop("huge pages") in ("ok", "note") and not fixes
    assert statuses == dict.fromkeys(["/dev/shm", "memory", "descriptors", "store"], "ok")


def test_dockers_defaults_get_a_fix_for_each_platform(cgroup):
    need_modules("yaml")
    import yaml

    def confine():
        cgroup.enter()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 4096))

    statuses, fixes = doctor("64m", preexec_fn=confine)
    assert [statuses[name] for name in ("/dev/shm", "memory", "descriptors")] == ["warn"] * 3
    assert fixes["docker"] == "--shm-size=2g --memory=4g --ulimit nofile=4096"
    compose = {"shm_size": "2gb", "mem_limit": "4g", "ulimits": {"nofile": 4096}}
    assert yaml.safe_load(fixes["compose"]) == compose
    container = {
        "volumeMounts": [{"name": "dshm", "mountPath": "/dev/shm"}],
        "resources": {"limits": {"memory": "4Gi"}},
    }
    volume = {"name": "dshm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}
    assert yaml.safe_load(fixes["kubernetes"]) == {"containers": [container], "volumes": [volume]}


def test_the_shell_fix_cures_a_full_or_read_only_dev_shm():
    need(os.geteuid() == 0, "root, which the fix asks for")
    for harm in ("fallocate -l 64MiB /dev/shm/x", "mount -o remount,ro,size=64m tmpfs /dev/shm"):
        statuses, fixes = doctor("64m", harm)
        assert (statuses["/dev/shm"], statuses["store"]) == ("fail", "ok")
        cured, _ = doctor("64m", f"{harm} && {fixes['shell'].removeprefix('sudo ')}")
        assert cured["/dev/shm"] == "ok"


def test_a_store_that_cannot_start_is_a_failure():
    assert doctor(before="ulimit -f 100")[0]["store"] == "fail"


def test_it_says_what_still_needs_dev_shm():
    text = run([*boxed("64m"), EBBTIDE, "doctor"], check=False).stdout
    assert all(word in text for word in ("NCCL", "shared_memory", "semaphores", "--shm-size="))
