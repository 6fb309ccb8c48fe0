"""The Rust interface, from `crates/ebbtide/benches`."""

import os
import subprocess
import sys
from pathlib import Path


def rust() -> None:
    print("\n### From Rust, in one thread\n", flush=True)
    command = {"EBBTIDE_COMMAND": str(Path(sys.executable).with_name("ebbtide"))}
    bench = ["cargo", "bench", "--quiet", "--frozen", "-p", "ebbtide", "--bench", "round_trips"]
    subprocess.run(bench, env=os.environ | command, cwd=Path(__file__).parent, check=True)
