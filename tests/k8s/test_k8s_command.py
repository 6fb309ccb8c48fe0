"""Files, outputs and exit statuses of `patch` and `check`, and the pre-commit hook."""

import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from manifests import MOUNT, POD, VOLUME, container, dump, k8s, load, memory, pod, spec, with_shm
from manifests import resource as custom
from support import EBBTIDE, MIB, ROOT, need, need_modules, run

BARE, PATCHED = pod(spec()), pod(with_shm(spec()))


def test_a_directory_becomes_one_stream(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / ".hidden").mkdir()
    (tmp_path / "a.json").write_text(json.dumps(BARE))
    (tmp_path / "b.YML").write_text(dump(BARE).rstrip(), encoding="utf-8-sig")
    (tmp_path / "c.yaml").write_text("%YAML 1.1\n---\n" + dump(BARE), encoding="utf-16")
    (tmp_path / "sub" / "d.yaml").write_text("# header\n---\n" + dump(BARE))
    for ignored in ["notes.txt", ".hidden/e.yaml"]:
        (tmp_path / ignored).write_text("{{ not yaml")
    text = k8s("patch", tmp_path, tmp_path / "a.json", "-", text=dump(BARE)).stdout
    assert load(text) == [PATCHED] * 5


def test_in_place_keeps_links_and_modes_and_touches_only_what_changes(tmp_path):
    real, link, done = (tmp_path / name for name in ["real.yaml", "link.yaml", "done.yaml"])
    real.write_text(dump(BARE))
    real.chmod(0o640)
    link.symlink_to(real.name)
    done.write_text(dump(PATCHED))
    untouched = done.stat()
    with real.open() as reader:
        assert k8s("patch", "--in-place", tmp_path).stdout == ""
        assert load(reader.read()) == [BARE], "one who has the file open never sees half of it"
    assert load(real.read_text()) == [PATCHED]
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert (done.stat().st_ino, done.stat().st_mtime_ns) == (
        untouched.st_ino,
        untouched.st_mtime_ns,
    )
    assert len(os.listdir(tmp_path)) == 3


def test_in_place_changes_no_file_unless_it_can_write_all(tmp_path):
    files = {"a.yaml": dump(BARE), "b.yaml": dump(*[BARE] * 100)}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXFSZ])

    result = k8s("patch", "--in-place", tmp_path, preexec_fn=limit_file_size, check=False)
    assert result.returncode == 1 and "b.yaml: cannot replace it" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_the_diff_applies(tmp_path):
    need(shutil.which("patch"), "the patch program")
    files = {
        "several.yaml": dump(BARE, PATCHED, BARE, BARE),
        "no newline é.yaml": dump(BARE).rstrip(),
        "windows.yaml": "\ufeff" + dump(BARE).replace("\n", "\r\n"),
        "script.yaml": POD + "  containers:\n  - args:\n    - |\n      end",
        "spread.json": json.dumps(BARE, indent=2),
        "tight.json": json.dumps(BARE),
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    diff = k8s("patch", "--diff", ".", cwd=tmp_path).stdout
    applied = run(
        ["patch", "-p0", "--binary", "--fuzz=0"], input=diff.encode(), text=False, cwd=tmp_path
    )
    assert b"offset" not in applied.stdout
    for name, text in files.items():
        assert (tmp_path / name).read_bytes().decode() == k8s("patch", text=text).stdout
    assert k8s("patch", "--diff", *files, cwd=tmp_path).stdout == ""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["patch", "--in-place"], "needs files"),
        (["patch", "--in-place", "--diff"], "cannot be used with"),
        (["patch", "--container", "mian"], 'no workload has a container named "mian"'),
        (["check", "--container", "mian"], 'no workload has a container named "mian"'),
        (["patch", "--size-limit", "64"], "from 1 MiB"),
        (["patch", "-", "missing.yaml"], "missing.yaml: cannot read it"),
        (["check", "."], "holds no .yaml"),
        (["policy", "--size-limit", "50%"], "percentage"),
        (["policy", "--container", "a'b"], "only letters"),
    ],
)
def test_bad_usage(tmp_path, arguments, words):
    result = k8s(*arguments, text=dump(BARE), cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def mounting(volume, limit=None, mount=MOUNT, **fields):
    resources = {"resources": {"limits": {"memory": limit}}} if limit else {}
    return pod(spec(container("main", mount, **resources), volumes=[volume], **fields))


# Each has a pod, the text on the line at fault, and words of the problem and of the fix.
FINDINGS = [
    (BARE, "- name: main", "default /dev/shm", "ebbtide k8s patch"),
    (mounting({"name": "dshm", "emptyDir": {}}), "emptyDir", "on disk", "medium: Memory"),
    (mounting({"name": "dshm"}), "- name: dshm", "on disk", "medium: Memory"),
    (
        mounting({"name": "dshm", "hostPath": {"path": "/mnt"}}),
        "hostPath",
        "on disk",
        "medium: Memory",
    ),
    (
        mounting({"name": "dshm", "persistentVolumeClaim": {}}),
        "persistentVolumeClaim",
        "not memory",
        "medium: Memory",
    ),
    (mounting(memory("dshm", medium="memory")), "medium", "`medium: memory`", "`medium: Memory`"),
    (mounting(memory("dshm", sizeLimit="64m")), "sizeLimit", "0.064 bytes", "64Mi"),
    (mounting(memory("dshm", sizeLimit="1GB")), "sizeLimit", "not a Kubernetes quantity", "8Gi"),
    (
        mounting(memory("dshm", sizeLimit="1Gi"), "1G"),
        "sizeLimit",
        "above the memory limit",
        "lower",
    ),
    (
        mounting(memory("dshm", sizeLimit="2Gi"), resources={"limits": {"memory": 1 << 30}}),
        "sizeLimit",
        "limit of 1 GiB",
        "lower",
    ),
    (mounting(memory("dshm", sizeLimit="64Mi")), "sizeLimit", "no more than the default", "8Gi"),
    (
        custom(
            "ray.io/v1",
            "RayCluster",
            {
                "workerGroupSpecs": [
                    {"template": {"spec": mounting(memory("dshm", sizeLimit="64M"))["spec"]}}
                ]
            },
        ),
        "sizeLimit",
        "no more than the default",
        "8Gi",
    ),
    (mounting(memory("other")), "- name: dshm", "does not have", "add it"),
    (mounting(VOLUME, mount=MOUNT | {"readOnly": True}), "readOnly", "cannot write", "remove"),
]


def test_check_reports_the_line_the_problem_and_the_fix(tmp_path):
    text = dump(*(case[0] for case in FINDINGS))
    (tmp_path / "pods.yaml").write_text(text)
    plain = k8s("check", "pods.yaml", cwd=tmp_path, check=False)
    as_json = k8s("check", "--json", "pods.yaml", cwd=tmp_path, check=False)
    assert plain.returncode == as_json.returncode == 1
    findings = json.loads(as_json.stdout)
    for finding, (_, culprit, problem, fix) in zip(findings, FINDINGS, strict=True):
        assert culprit in text.splitlines()[finding["line"] - 1]
        assert problem in finding["problem"] and fix in finding["fix"]
    form = "{file}:{line}: {object}: {problem}. Fix: {fix}"
    assert plain.stdout.splitlines() == [form.format(**finding) for finding in findings]


def test_check_passes_what_is_right():
    halves = [container(name, MOUNT, resources={"limits": {"memory": "1Gi"}}) for name in "ab"]
    text = dump(
        PATCHED,
        mounting(memory("dshm", sizeLimit="1024Mi"), "1Gi"),
        mounting({"name": "dshm", "hostPath": {"path": "/dev/shm"}}),
        pod(spec(*halves, volumes=[memory("dshm", sizeLimit="2Gi")])),
        pod(spec(hostIPC=True)),
    )
    result = k8s("check", text=text)
    assert result.stdout == "" and "skipped the pod: with hostIPC" in result.stderr


def test_check_says_what_it_has_checked_and_what_it_has_not():
    assert "checked 0 workloads" in k8s("check").stderr
    unknown = [
        BARE | {"kind": "POD"},
        custom("kubernetes.dask.org/v1", "DaskCluster", {"worker": {"spec": spec()}}),
        custom("sparkoperator.k8s.io/v1beta2", "SparkApplication", {"image": "spark"}),
        custom("tekton.dev/v1", "Task", {"steps": [container("a"), container("b")]}),
    ]
    data = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"image": "busybox"}}
    listed = {"apiVersion": "v1", "kind": "List", "items": [PATCHED, PATCHED, *unknown[2:]]}
    *named, count = k8s("check", text=dump(*unknown[:2], data, listed)).stderr.splitlines()
    assert "checked 2 workloads" in count
    for line, document in zip(named, unknown, strict=True):
        assert f" {document['kind']}/x: not checked" in line


def test_kustomize_overlays_are_left_alone(tmp_path):
    overlays = {
        "prod/kustomization.yaml": {
            "patches": [{"path": "deep/new.yaml"}, {"patch": "inline"}],
            "patchesStrategicMerge": ["./old.yaml"],
        },
        "prod/deep/new.yaml": BARE,
        "prod/old.yaml": BARE,
        "unlisted/pod.yaml": BARE | {"$patch": "delete"},
        "unlisted/container.yaml": pod(spec({"name": "main", "$patch": "delete"})),
    }
    for name, data in (overlays | {"prod/whole.yaml": BARE}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(dump(data))
    assert k8s("patch", "--in-place", tmp_path).stderr.count("a patch to another") == 4
    assert all((tmp_path / name).read_text() == dump(data) for name, data in overlays.items())
    assert load((tmp_path / "prod/whole.yaml").read_text()) == [PATCHED]
    assert "a patch to another" in k8s("check", "new.yaml", cwd=tmp_path / "prod/deep").stderr

    (tmp_path / "prod/kustomization.yaml").write_text("patches: [")
    unsure = k8s("patch", "--in-place", tmp_path / "prod/old.yaml", check=False)
    assert unsure.returncode == 2 and "cannot tell which files are overlays" in unsure.stderr


@pytest.mark.parametrize("shape", ["pods", "scalars"])
def test_a_large_file_fits_a_small_job(tmp_path, shape):
    text = {
        "pods": lambda: "kind: List\nitems:\n" + f"- {json.dumps(BARE)}\n" * 61_000,
        "scalars": lambda: dump(BARE) + "junk:\n" + "- a\n" * 1_950_000,
    }[shape]()
    (tmp_path / "large.yaml").write_text(text)

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (384 * MIB, 384 * MIB))

    k8s("patch", "--in-place", tmp_path, preexec_fn=limit_memory)
    assert len(text) > 7_800_000 and "dshm" in (tmp_path / "large.yaml").read_text()


def test_the_plugin_of_helm(tmp_path):
    helm = ROOT / ".venv" / "kubernetes" / "bin" / "helm"
    need(helm.exists(), "the Helm that `make kubernetes` installs")
    (tmp_path / "chart" / "templates").mkdir(parents=True)
    (tmp_path / "chart" / "Chart.yaml").write_text("{apiVersion: v2, name: a, version: 1.0.0}")
    (tmp_path / "chart" / "templates" / "pod.yaml").write_text(dump(BARE))
    home = {f"HELM_{kind}_HOME": str(tmp_path / kind) for kind in ["CACHE", "CONFIG", "DATA"]}
    env = home | {"PATH": str(Path(EBBTIDE).parent), "KUBECONFIG": os.devnull}
    run([helm, "plugin", "install", ROOT / "packaging" / "helm"], env=env)
    template = [helm, "template", tmp_path / "chart", "--post-renderer", "ebbtide"]
    assert load(run(template, env=env).stdout) == [PATCHED]
    sized = run([*template, "--post-renderer-args=--size-limit=2Gi"], env=env).stdout
    assert load(sized) == [pod(with_shm(spec(), volume=memory("dshm", sizeLimit="2Gi")))]


def test_check_goes_on_past_a_bad_file(tmp_path):
    (tmp_path / "a.yaml").write_text("a: [")
    (tmp_path / "b.yaml").write_text(dump(BARE))
    result = k8s("check", tmp_path, check=False)
    assert result.returncode == 2 and "a.yaml:" in result.stderr and "b.yaml:" in result.stdout


@pytest.mark.parametrize("command", [["patch", "--diff"], ["check"], ["check", "--json"]])
def test_names_cannot_control_the_terminal(tmp_path, command):
    (tmp_path / "\x1b[2J.yaml").write_text(dump(pod(spec(container("\x1b[2J")), name="\u202e")))
    result = k8s(*command, tmp_path, check=False)
    assert "[2J" in result.stdout
    assert not {"\x1b", "\u202e"} & set(result.stdout + result.stderr)


def test_the_pre_commit_hook(tmp_path):
    need_modules("pre_commit")
    need(shutil.which("git"), "git")
    hooks = ROOT / ".pre-commit-hooks.yaml"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": {"PRE_COMMIT_HOME": str(tmp_path / ".cache"), "PATH": path}}
    pre_commit = [sys.executable, "-m", "pre_commit"]
    run([*pre_commit, "validate-manifest", hooks], **options)

    # The installed command stands in for the one that pre-commit would build.
    [[hook]] = load(hooks.read_text())
    config = {"repos": [{"repo": "local", "hooks": [hook | {"language": "system"}]}]}
    (tmp_path / ".pre-commit-config.yaml").write_text(dump(config))
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "job.yaml").write_text("name: {{ .Release.Name }}\n")
    (tmp_path / "pod.yaml").write_text(dump(BARE))
    run(["git", "init", "--quiet"], cwd=tmp_path)
    run(["git", "add", "templates", "pod.yaml", ".pre-commit-config.yaml"], cwd=tmp_path)
    failed = run([*pre_commit, "run", "--all-files"], check=False, **options)
    assert failed.returncode == 1 and "pod.yaml:7: Pod/x" in failed.stdout
    k8s("patch", "--in-place", tmp_path / "pod.yaml")
    assert "Passed" in run([*pre_commit, "run", "--all-files"], **options).stdout
