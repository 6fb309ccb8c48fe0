"""The Rust interface, from `rust/`."""

import os
import subprocess
import sys
from pathlib import Path


def rust() -> None:
    print("\n### From Rust, in one thread\n", flush=True)
    command = {"EBBTIDE_COMMAND": str(Path(sys.executable).with_name("ebbtide"))}
    # Built by `make bench`, since there is no network here.
    program = Path(__file__).parent.parent / "target" / "benches" / "release" / "round-trips"
    subprocess.run([program], env=os.environ | command, check=True)
