"""`ebbtide run --ray`: a stock Ray that returns its store's idle memory."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
import ray
import yaml

from planting import explain, in_a_box, only
from support import EBBTIDE, MIB, PATIENCE, ROOT, boxed, eventually, need, run, serving, started

PROGRAMS = Path(__file__).with_name("programs")
RAYLET = Path(ray.__file__).with_name("core") / "src/ray/raylet/raylet"
STOOD_DOWN = "ebbtide: --ray leaves this node as it is"


@pytest.fixture
def environment():
    # Ray puts sockets below it, so pytest's own directory would be too long.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        yield {"RAY_TMPDIR": directory, "RAY_enable_metrics_collection": "0"}


def under_ray(program, *arguments, env, shm="8g"):
    launcher = [*boxed(shm), EBBTIDE, "run", "--ray", "--retain", "0", "--"]
    result = run([*launcher, sys.executable, PROGRAMS / program, *arguments], env=env)
    return result.stdout.splitlines()[-1], result.stderr


@pytest.mark.parametrize("folder", ["old-ray", "middle-ray", None])
def test_a_soak_finds_no_wrong_byte_and_leaves_only_live_pages(environment, folder):
    if folder:
        need((ROOT / ".venv" / folder / "ray").exists(), "older Rays, and so Python 3.11")
        environment["PYTHONPATH"] = str(ROOT / ".venv" / folder)
    output, said = under_ray("store_soak.py", env=environment)
    report = json.loads(output)
    assert report["ray"] == {"old-ray": "2.9.3", "middle-ray": "2.47.1", None: "2.61.0"}[folder]
    assert report["spilled_bytes"] and report["kills"] and report["has_jemalloc"]
    assert STOOD_DOWN not in said and "did nothing" not in said


def test_a_full_dev_shm_is_rays_own_error_and_no_bus_error(environment):
    need(shutil.which("strace"), "strace")
    assert under_ray("crowded_out.py", env=environment, shm="200m")[0] == "right"


@pytest.mark.parametrize("cause", ["preallocated", "on disk"])
def test_a_store_that_is_not_ours_to_touch_is_left_alone(environment, cause):
    if cause == "preallocated":
        environment["RAY_preallocate_plasma_memory"] = "1"
    arguments = [ROOT / ".venv"] if cause == "on disk" else []
    report = json.loads(under_ray("left_alone.py", *arguments, env=environment)[0])
    assert report["said"].count(STOOD_DOWN) == 1 and cause in report["said"]
    assert not report["is_sweeping"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"\x002.61.0\0", b"\x002.62.0\0", "tested on Ray 2.9 to 2.61, and this is 2.62.0"),
        (b"_ZTVN6plasma15PlasmaAllocatorE", b"_ZTVN6plasma15PlasmaAllocatoRE", "lacks the symbol"),
        (b"_ZN6plasma12mmap_recordsE\0", b"plasmaPhysicalPageTrimmer\0", "trims its store itself"),
        # The name goes to another function, so that its slot points to the wrong one.
        (b"PlasmaAllocator9AllocatedEv\0", b"PlasmaAllocator9AllocatedEv\0", "not laid out"),
    ],
    ids=["version", "symbol", "own trimming", "slots"],
)
def test_an_unfamiliar_raylet_runs_as_stock(tmp_path, old, new, cause):
    program = RAYLET.read_bytes()
    if old == new:
        ours, theirs = (
            b"_ZNK6plasma15" + old,
            b"_ZN6plasma15PlasmaAllocator15BuildAllocationEPvmb\0",
        )
        program = program.replace(ours, b"X" + ours[1:]).replace(
            theirs, ours.ljust(len(theirs), b"\0")
        )
    (changed := tmp_path / "raylet").write_bytes(program.replace(old, new))
    changed.chmod(0o755)
    result = run([EBBTIDE, "run", "--ray", "--", changed, "--version"])
    assert result.stderr.count(STOOD_DOWN) == 1 and cause in result.stderr
    assert result.stdout == run([changed, "--version"]).stdout


def test_only_a_raylet_under_the_flag_is_touched():
    command = [EBBTIDE, "run", "--ray", "--", RAYLET, "--version"]
    assert run(command).stderr == ""
    assert (
        "trims its store" in run(command, env={"RAY_plasma_physical_trim_enabled": "true"}).stderr
    )


def test_the_flag_says_when_the_job_started_no_node(tmp_path):
    with serving(tmp_path / "s"):
        command = [EBBTIDE, "run", "--ray", "--retain", "1s", "--", sys.executable, "-c", ""]
        said = run(command, env={"EBBTIDE_SOCKET": str(tmp_path / "s")}).stderr
    assert said.count("--ray did nothing") == 1


def kuberay_command(start):
    """What the containers of the example cluster run."""
    cluster = yaml.safe_load((ROOT / "packaging/kubernetes/raycluster.yaml").read_text())
    [container] = cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    # Not in a login shell, which would reset the PATH.
    return ["bash", "-c", *container["args"]], {
        "KUBERAY_GEN_RAY_START_CMD": shlex.join([*start, "--block"]),
        "PATH": f"{Path(EBBTIDE).parent}:{os.environ['PATH']}",
    }


def assert_shows_16_mib_live_and_the_rest_returned():
    def store():
        return only(explain()["segments"], kind="ray")

    def has_caught_up():
        figures = store()
        return figures["live_bytes"] < 17 * MIB and figures["returned_bytes"] > 111.9 * MIB

    assert eventually(has_caught_up, PATIENCE)
    shown = store()
    assert 16 * MIB <= shown["live_bytes"] < 17 * MIB and shown["free_with"] is None
    assert shown["live_bytes"] + shown["warm_bytes"] == shutil.disk_usage("/dev/shm").used
    assert 128 * MIB <= shown["bytes"] + shown["returned_bytes"] < 129 * MIB
    text = run([EBBTIDE, "explain"]).stdout
    assert re.search(
        r"^  ray +16 MiB .*live, in raylet.*\n  ray .*112 MiB more is returned", text, re.M
    )
    assert re.search(r"RAYLET.*\n\d+ +16 MiB .* 16 MiB +112 MiB", run([EBBTIDE, "top"]).stdout)

    def metrics():
        with contextlib.suppress(OSError), urlopen("http://127.0.0.1:9100/metrics") as answer:
            return answer.read().decode()

    with started([EBBTIDE, "top", "--http", "9100"]):
        samples = re.findall(
            r'ray_store_bytes.*state="(\w+)"} (\d+)', eventually(metrics, PATIENCE)
        )
    assert samples == [(s, str(shown[f"{s}_bytes"])) for s in ("live", "warm", "returned")]


@pytest.mark.parametrize("way", ["detached", "as KubeRay does"])
@in_a_box
def test_a_node_from_ray_start_returns_its_memory_and_says_so(environment, way):
    def has_raylet():
        return any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"]))

    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--num-cpus=0"]
    start += ["--include-dashboard=false", f"--object-store-memory={256 * MIB}"]
    command, variables = [EBBTIDE, "run", "--ray", "--", *start], {}
    if way != "detached":
        command, variables = kuberay_command(start)
    with started(command, env=environment | variables) as head:
        assert way != "detached" or head.wait(2 * PATIENCE) == 0
        assert eventually(has_raylet, PATIENCE)
        burst = [sys.executable, PROGRAMS / "burst.py", "127.0.0.1:6379"]
        with started(burst, env=environment) as driver:
            assert driver.stdout.readline() == "ready\n"
            assert eventually(lambda: shutil.disk_usage("/dev/shm").used < 17 * MIB, PATIENCE)
            assert_shows_16_mib_live_and_the_rest_returned()
            driver.communicate(timeout=PATIENCE)
            assert driver.returncode == 0


def test_the_summary_names_the_flag_for_a_stock_ray(environment):
    burst = [sys.executable, PROGRAMS / "burst.py", "local"]
    with started([*boxed(), EBBTIDE, "run", "--summary", "--", *burst], env=environment) as job:
        assert job.stdout.readline() == "ready\n"
        # The store is looked at once a second, and nothing shows when.
        time.sleep(4)
        said = job.communicate(timeout=2 * PATIENCE)[1]
    assert re.search(r"Ray's object store grew to 128 MiB.*`ebbtide run --ray`", said)
