"""What users install works in a fresh environment, away from the checkout."""

import os
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support import ROOT, boxed, need, need_modules, run

PROGRAMS = Path(__file__).with_name("programs")
FREE_THREADED = ROOT / ".venv" / "free-threaded" / "bin" / "python"
OUR_CRATES = [path.parent.name for path in ROOT.glob("crates/*/Cargo.toml")]
BINDINGS = ["ebbtide-python", "pyo3", "pyo3-ffi", "numpy"]

pytestmark = pytest.mark.timeout(1200)


def built(pattern):
    found = list(ROOT.glob(f"dist/{pattern}"))
    need(found, f"dist/{pattern}, which `make test-compat` builds")
    return found[0]


@pytest.fixture
def wheel():
    return built(f"*-abi3-*_{os.uname().machine}.whl")


def install(folder, *requirements, python=sys.executable, unoptimised=OUR_CRATES + BINDINGS):
    """A build reuses what `cargo test` has compiled. What is unoptimised lies apart from that."""
    run([python, "-m", "venv", folder / "venv"])
    scripts = folder / "venv" / "bin"
    quick = [f"--config=profile.dev.package.{crate}.opt-level=0" for crate in unoptimised]
    environment = {
        "CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target")),
        "MATURIN_PEP517_ARGS": " ".join(["--profile=dev", *quick]),
    }
    pip = [scripts / "pip", "install", "--quiet", "--no-compile"]
    run([*pip, *requirements], env=environment, cwd=folder, timeout=1100)
    return scripts


def assert_works_in_a_container(folder, scripts):
    need_modules("torch")
    # torch is too large to install again. This path comes after the environment's own.
    site = next(scripts.parent.glob("lib/*/site-packages"))
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    for program in [PROGRAMS / "installed.py", ROOT / "tests/shm/programs/shm_users.py"]:
        shutil.copy(program, folder)
    for flags, program in [([], ["installed.py"]), (["--shm"], ["shm_users.py", "segment"])]:
        job = [scripts / "ebbtide", "run", *flags, "--", scripts / "python", *program]
        bare = ["env", "PATH=/nowhere", "PYTHONPATH="]
        result = run([*boxed("64m"), *bare, *job], cwd=folder)
        assert (result.stdout, result.stderr) == ("right\n", "")


def test_the_wheel(tmp_path, wheel):
    assert_works_in_a_container(tmp_path, install(tmp_path, wheel))


def test_the_wheel_needs_no_more_than_glibc_2_28(tmp_path, wheel):
    need_modules("auditwheel")
    assert "manylinux_2_28" in wheel.name
    shown = " ".join(run([sys.executable, "-m", "auditwheel", "show", wheel]).stdout.split())
    assert int(re.search(r'following platform tag: "manylinux_2_(\d+)', shown)[1]) <= 28

    # A function that came later is linked with no version, and auditwheel does not see it.
    with zipfile.ZipFile(wheel) as archive:
        extension = archive.extract("ebbtide/_native.abi3.so", tmp_path)
    symbols = run(["nm", "--dynamic", "--undefined-only", extension]).stdout
    required = re.findall(r" U (\S+)", symbols)
    others = [name for name in required if not re.match(r"_?Py|.*@GLIBC", name)]
    # The unwinder must be the system's. See packaging/libgcc_s.c.
    assert {name.rpartition("_")[0] for name in others} == {"_Unwind"}


def test_a_git_url_and_the_source_package(tmp_path):
    need(shutil.which("git") and shutil.which("cargo"), "git and cargo")
    need((ROOT / ".git").exists(), "a git checkout")
    run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"])
    # In this order the second compiles nothing again, unless it lacks a file.
    for name, source in [("git", f"git+file://{tmp_path}/clone"), ("sdist", built("*.tar.gz"))]:
        (folder := tmp_path / name).mkdir()
        assert_works_in_a_container(folder, install(folder, source))


def test_free_threaded_python(tmp_path):
    need(FREE_THREADED.exists(), "the Python that `make .venv/free-threaded` installs")
    packages = ROOT, "pytest", "pytest-timeout"
    scripts = install(tmp_path, *packages, python=FREE_THREADED, unoptimised=BINDINGS)
    run([scripts / "python", "-c", "import ebbtide, sys; assert not sys._is_gil_enabled()"])
    pytest_there = [scripts / "python", "-m", "pytest", "-p", "no:cacheprovider"]
    run([*pytest_there, "tests/store/test_threads.py"], cwd=ROOT)
