"""One real loader from end to end, in a container's 64 MiB /dev/shm. tests/loaders has the rest."""

import sys
from pathlib import Path

from support import EBBTIDE, boxed, need_modules, run

PROGRAMS = Path(__file__).with_name("programs")


def test_four_workers_two_epochs_and_a_shared_model():
    need_modules("torch")
    program = PROGRAMS / "torch_loader.py"
    result = run([*boxed("64m"), EBBTIDE, "run", "--", sys.executable, program])
    assert result.stdout.split() == ["12", "12", "1.0"]
