"""A message repeats at most a line of what it was given."""

import pytest

import ebbtide
from support import EBBTIDE, run

# The kernel allows an argument 128 KiB.
LONG = "x\t" * 25_000 + "x" * 50_000
WORD = "x" * 100_000
MOST_CHARACTERS = 1000
TENANT = 'limit = "1GiB"\n[tenants.a]\nsocket = "a"\n'
POD = "kind: Pod\nspec:\n  containers:\n  - "
MOUNTING = POD + "volumeMounts: [{name: v, mountPath: /dev/shm}]\n  volumes:\n  - name: v\n    "

COMMANDS = {
    "verb": [LONG],
    "flag": ["run", f"--{LONG}"],
    "size": ["run", "--limit", LONG, "true"],
    "retention": ["run", "--retain", LONG, "true"],
    "spill directory": ["run", "--spill-dir", LONG, "true"],
    "program": ["run", LONG],
    "stray": ["stats", LONG],
    "socket": ["stats", "--socket", LONG],
    "abstract socket": ["stats", "--socket", f"@ebbtide-{LONG}"],
    "served socket": ["serve", "--socket", LONG],
    "configuration": ["serve", "--config", LONG],
    "file": ["put", "name", LONG],
    "duration": ["get", "name", "--timeout", LONG],
    "address": ["top", "--http", LONG],
    "manifest": ["k8s", "check", LONG],
    "container": ["k8s", "policy", "--container", WORD],
}
CONFIGURATIONS = {
    "value": f'limit = "{LONG}"',
    "key": f"{WORD} = 1",
    "type": f'spill = "{LONG}"',
    "user": f'{TENANT}uids = ["{WORD}"]',
}
MANIFESTS = {
    "alias": f"kind: *{WORD}",
    "object": f"metadata: {{name: {WORD}}}\n{POD}name: a",
    "container": f"{POD}name: {WORD}",
    "switch": f"metadata: {{annotations: {{ebbtide/shm: {WORD}}}}}\n{POD}name: a",
    "medium": f"{MOUNTING}emptyDir: {{medium: {WORD}}}",
    "size": f"{MOUNTING}emptyDir: {{medium: Memory, sizeLimit: {WORD}}}",
}


def expect_brief_failure(*words, **options):
    result = run([EBBTIDE, *words], check=False, **options)
    assert result.returncode and 0 < len(result.stdout + result.stderr) < MOST_CHARACTERS


@pytest.mark.parametrize("case", COMMANDS)
def test_an_argument(tmp_path, case):
    expect_brief_failure(*COMMANDS[case], cwd=tmp_path)


@pytest.mark.parametrize("case", CONFIGURATIONS)
def test_a_configuration(tmp_path, case):
    (tmp_path / "node.toml").write_text(CONFIGURATIONS[case])
    expect_brief_failure("serve", "--check", "--config", "node.toml", cwd=tmp_path)


@pytest.mark.parametrize("case", MANIFESTS)
def test_a_manifest(case):
    expect_brief_failure("k8s", "check", input=MANIFESTS[case])


@pytest.mark.parametrize("option", ["socket", "limit", "retain", "spill_dir"])
def test_an_option_of_connect(option):
    with pytest.raises(ebbtide.Error) as raised:
        ebbtide.connect(**{option: LONG})
    assert len(str(raised.value)) < MOST_CHARACTERS
