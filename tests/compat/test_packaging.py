"""What users install works in a fresh environment, away from the checkout."""

import os
import shutil
import sys

import pytest

from support import ROOT, need, run

PROGRAM = """
import ebbtide, importlib.resources, multiprocessing.queues, numpy, sys
assert ebbtide.__file__.startswith(sys.prefix)
assert {"py.typed", "_native.pyi"} <= {f.name for f in importlib.resources.files(ebbtide).iterdir()}
assert multiprocessing.queues._ForkingPickler.__module__.startswith("ebbtide")
print(ebbtide.get(ebbtide.put({"a": numpy.arange(3)})))
"""


def assert_installs(tmp_path, requirement):
    run([sys.executable, "-m", "venv", tmp_path / "venv"])
    scripts = tmp_path / "venv" / "bin"
    # Reusing the checkout's builds of the dependencies saves minutes.
    target = os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))
    install = [scripts / "pip", "install", "--quiet", "--no-compile", requirement]
    # Optimising our own crates again would take as long. Unoptimised, they also lie apart there.
    crates = [path.parent.name for path in ROOT.glob("crates/*/Cargo.toml")]
    quick = [f"--config=profile.release.package.{crate}.opt-level=0" for crate in crates]
    environment = {"CARGO_TARGET_DIR": target, "MATURIN_PEP517_ARGS": " ".join(quick)}
    run(install, env=environment, cwd=tmp_path, timeout=1100)
    command = [scripts / "ebbtide", "run", "--", scripts / "python", "-c", PROGRAM]
    result = run(command, env={"PATH": "/nowhere", "PYTHONPATH": ""}, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("{'a': array([0, 1, 2])}\n", "")


def test_the_wheel(tmp_path):
    wheels = list(ROOT.glob("dist/*.whl"))
    need(wheels, "the wheel that `make wheel` builds")
    assert_installs(tmp_path, wheels[0])


@pytest.mark.timeout(1200)
def test_a_git_url(tmp_path):
    need(shutil.which("git") and shutil.which("cargo"), "git and cargo")
    need((ROOT / ".git").exists(), "a git checkout")
    run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"])
    assert_installs(tmp_path, f"git+file://{tmp_path}/clone")
