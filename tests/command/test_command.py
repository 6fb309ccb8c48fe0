"""`stats`, `ls`, `put`, `get`, `rm` and `trim`."""

import json
import os
import subprocess

import numpy as np
import pytest

import ebbtide
from support import EBBTIDE, MIB, PATIENCE, keeper_of, kernel_bytes, run, serving, started


@pytest.fixture
def command(served):
    def command(*words, status=0, **options):
        environment = {"EBBTIDE_SOCKET": str(served)}
        result = run([EBBTIDE, *words], env=environment, check=False, **options)
        assert result.returncode == status, result.stderr
        assert bool(result.stderr) == bool(status)
        return result.stderr if status else result.stdout

    return command


@pytest.mark.parametrize("nbytes", [0, 5, 3 * MIB])
def test_a_file_or_a_pipe_comes_back_as_it_was(command, tmp_path, nbytes):
    (file := tmp_path / "file").write_bytes(contents := os.urandom(nbytes))
    command("put", "file", file)
    command("put", "pipe", "-", input=contents, text=False)
    assert command("get", "file", text=False) == command("get", "pipe", text=False) == contents


def test_a_file_that_misstates_its_size(command):
    command("put", "name", "/proc/version")
    with open("/proc/version") as file:
        assert command("get", "name") == file.read()


def test_ls_lists_names_with_sizes_and_expiry(command):
    assert json.loads(command("ls", "--json")) == []
    command("put", "b", "-", "--ttl", "2h", input="x" * MIB)
    command("put", "a", "-", input="")
    a, b = json.loads(command("ls", "--json"))
    assert (a["name"], a["expires_in_seconds"], b["name"]) == ("a", None, "b")
    assert b["bytes"] >= MIB and 7000 < b["expires_in_seconds"] <= 7200
    header, *rows = (line.split() for line in command("ls").splitlines())
    assert header == ["SIZE", "AGE", "EXPIRES", "NAME"]
    assert (rows[0][-2:], rows[1][:2]) == (["never", "a"], ["1", "MiB"])


@pytest.mark.parametrize(
    "name",
    ["\x1b[2J\x07", "two\nlines\r", "\x9b31m\x7f", "\u202eexe.txt", "\u200f", "--json", '"\\'],
)
def test_hostile_names_stay_text(command, name):
    missing = command("get", "--", name, status=1)
    command("put", "--", name, "-", input="value")
    assert command("get", "--", name) == "value"
    listing, as_json = command("ls"), command("ls", "--json")
    assert [entry["name"] for entry in json.loads(as_json)] == [name]
    assert (listing.count("\n"), missing.count("\n")) == (2, 1)
    assert (listing + missing + as_json).replace("\n", "").isprintable()
    command("rm", "--", name)


def test_ordinary_names_are_shown_as_they_are(command):
    name = 'it\'s a "modèle"/重み नमस्ते'
    command("put", name, "-", input="")
    assert command("ls").endswith(f"  {name}\n")


def test_rm_removes_what_it_can_and_reports_the_rest(command):
    for name in "ab":
        command("put", name, "-", input="")
    complaints = command("rm", "x", "a", "y", "b", status=1)
    assert '"x"' in complaints and '"y"' in complaints
    assert json.loads(command("ls", "--json")) == []


def test_get_can_wait_for_a_name(command, served):
    assert "no object named" in command("get", "name", "--timeout", "50ms", status=1)
    with started([EBBTIDE, "get", "name", "--timeout", "1m", "--socket", served]) as waiting:
        command("put", "name", "-", input="late")
        assert waiting.communicate(timeout=PATIENCE) == ("late", "")


def test_stats_and_trim_report_the_kernels_figures(tmp_path):
    def report(*words):
        return run([EBBTIDE, *words, "--socket", path]).stdout

    with serving(path := tmp_path / "store.sock", "--retain", "forever", "--limit", "1GiB"):
        store = ebbtide.connect(path)
        store.put(bytes(32 * MIB))
        stats, keeper = json.loads(report("stats", "--json")), keeper_of(store)
        assert stats == store.stats() and stats["backed_bytes"] == kernel_bytes(keeper)
        assert report("stats").split()[:3] == ["limit", "1", "GiB"]
        trimmed = json.loads(report("trim", "--json"))
        assert trimmed["returned_bytes"] >= 32 * MIB and kernel_bytes(keeper) < MIB
        assert report("trim").startswith("returned ")


def test_bad_usage_and_input_have_status_2_and_change_nothing(command, tmp_path):
    command("put", "kept", "-", input="as it was")
    for words, reason in [
        ([], "Usage"),
        (["frobnicate"], "unrecognized"),
        (["run"], "required"),
        (["keeper"], "ebbtide serve"),
        (["put", "kept", tmp_path / "missing"], "cannot read"),
        (["put", "kept", tmp_path], "cannot read"),
        (["put", "kept", "/dev/null", "--ttl", "soon"], "not a duration"),
        (["put", "", "/dev/zero"], "a name must be"),
        (["get", "x" * 1025], "a name must be"),
        (["rm", "kept", ""], "a name must be"),
    ]:
        assert reason in command(*words, status=2)
    assert command("get", "kept") == "as it was"


def test_more_than_the_limit_has_status_1(command, tmp_path):
    with open(sparse := tmp_path / "sparse", "wb") as file:
        file.truncate(1 << 40)
    for path in [sparse, "/dev/zero"]:
        assert "limit (256 MiB)" in command("put", "name", path, status=1)
    assert json.loads(command("stats", "--json"))["objects"] == 0


@pytest.mark.parametrize("words", ["stats", "ls", "trim", "get x", "rm x", "put x /dev/null"])
def test_without_a_store(tmp_path, words):
    unnamed = run([EBBTIDE, *words.split()], check=False)
    assert unnamed.returncode == 2 and "EBBTIDE_SOCKET" in unnamed.stderr
    missing = run([EBBTIDE, *words.split(), "--socket", tmp_path / "none"], check=False)
    assert missing.returncode == 1 and "no store at" in missing.stderr


def test_a_reader_that_leaves_is_no_failure_but_a_full_disk_is(served):
    ebbtide.connect(served).put(np.zeros(MIB), name="name")
    get = [EBBTIDE, "get", "name", "--socket", served]
    with started(get) as reader:
        reader.stdout.close()
        assert (reader.wait(PATIENCE), reader.stderr.read()) == (0, "")
    with open("/dev/full", "w") as full:
        result = subprocess.run(get, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and "No space left" in result.stderr


def test_the_version_is_the_packages():
    assert run([EBBTIDE, "--version"]).stdout == f"ebbtide {ebbtide.__version__}\n"


def test_bash_completes_a_verb():
    complete = """
        source <("$0" completions bash)
        COMP_WORDS=(ebbtide exp) COMP_CWORD=1; _ebbtide ebbtide exp ebbtide; echo "${COMPREPLY[@]}"
    """
    assert run(["bash", "-c", complete, EBBTIDE]).stdout == "explain\n"
