"""Shows that the soak fails without each guard. Usage: python -m soak.teeth [GUARD...]

It builds the package with the feature `soak-guards`, in which a variable names the guard to omit.
That build also pauses between accesses to the table, since a race of a few instructions is
otherwise all but never lost. If the soak still passes, a loom model of the race must fail.
"""

import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

from soak.guards import GUARDS, MODELS, VARIABLE
from support import ROOT

PACKAGE, LOOM = ROOT / "target" / "soak", ROOT / "target" / "loom"
FEATURE = "--features=ebbtide/soak-guards"
ON_TOP = ["census", "cli", "python"]
# A leak shows only at the end of a round, so a short soak comes first.
KILLS = [20, 400]
# The run with every guard on, which shows that nothing else fails the others.
CONTROL = "none"


def build():
    shutil.rmtree(PACKAGE, ignore_errors=True)
    maturin = [Path(sys.executable).with_name("maturin"), "build", "--quiet", "--locked"]
    options = ["--interpreter", sys.executable, "--out", PACKAGE]
    options.append(FEATURE)
    # Optimising these would take most of the time.
    options += [f"--config=profile.dev.package.ebbtide-{crate}.opt-level=0" for crate in ON_TOP]
    subprocess.run([*maturin, *options], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(PACKAGE.glob("*.whl"))) as wheel:
        wheel.extractall(PACKAGE)


def run_without(name, command, **environment):
    environment = os.environ | environment | {VARIABLE: name}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def soak_fault(name):
    """What the soak saw, or None if it passed."""
    for kills in KILLS:
        soak = [sys.executable, "-m", "soak", "--seed=1", "--patience=8"]
        soak += [f"--kills={kills}", f"--objects={500 * kills}"]
        result = run_without(name, soak, PYTHONPATH=f"{PACKAGE}:{ROOT / 'tests'}")
        if result.stdout.startswith("FAILED"):
            return result.stdout.splitlines()[0].partition(": ")[2]
        if result.returncode:
            sys.exit(f"The soak itself broke without {name}:\n{result.stderr}")
    return None


def model_fault(guard):
    test = ["cargo", "test", "--locked", "-p", "ebbtide", "--lib", "--target-dir", LOOM]
    model = MODELS[guard]
    test += [FEATURE, f"table::model::{model}"]
    control, result = (run_without(n, test, RUSTFLAGS="--cfg loom") for n in (CONTROL, guard))
    if "1 passed" not in control.stdout:
        sys.exit(f"{model} does not pass with every guard on:\n{control.stderr}")
    return f"the soak passed, and the model {model} failed" if result.returncode else None


def main(names):
    if unknown := set(names) - {CONTROL, *GUARDS}:
        sys.exit(f"No such guard: {', '.join(unknown)}. There are: {', '.join(GUARDS)}.")
    build()
    surprises = []
    for name in names or [CONTROL, *GUARDS]:
        started, fault = time.monotonic(), soak_fault(name)
        if not fault and name in MODELS:
            fault = model_fault(name)
        print(f"{name:20} {time.monotonic() - started:4.0f} s  {fault or 'passed'}", flush=True)
        if bool(fault) == (name == CONTROL):
            surprises.append(name)
    return f"Not as expected without: {', '.join(surprises)}" if surprises else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
