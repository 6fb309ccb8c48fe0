"""Starting `ebbtide serve` over what a killed one left."""

import contextlib
import os
import signal

from support import PATIENCE, run, started, strace


@contextlib.contextmanager
def killed_then_started_twice(serve, step, when=1):
    """Kills it at the `when`th call of `step`. Yields the one of two that then serves."""
    calls = ",".join(f"?{call}" for call in step.split(","))
    killer = strace("-o", os.devnull, "-e", f"inject={calls}:signal=KILL:when={when}")
    assert run([*killer, *serve], check=False, timeout=PATIENCE).returncode == -signal.SIGKILL
    with started(serve) as first, started(serve) as second:
        said = {server: server.stderr.readline() for server in [first, second]}
        loser, winner = sorted(said, key=lambda server: "serving at" in said[server])
        assert "already running" in said[loser] and loser.wait(PATIENCE) == 1
        yield winner
