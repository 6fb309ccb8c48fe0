"""A job of several pipelines under `ebbtide run`, and how far each has come."""

import collections
import contextlib
import os
import signal
import subprocess
import sys
import threading

from soak.cargo import Fault
from support import EBBTIDE, ROOT, clean_environment

# As a launch script would start them. Its first line of output names the job.
LAUNCH = """
    echo "$EBBTIDE_JOB"
    for name; do "$PYTHON" -m soak.outages.pipelines "$name" "$SEED" <&0 & done
    for name; do wait -n || exit; done
"""


class Job:
    def __init__(self, pipelines, seed, options, environment, log):
        self.pipelines, self._log = pipelines, log
        self.batches, self.carried = collections.Counter(), collections.Counter()
        own = {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT / "tests"), "SEED": str(seed)}
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [EBBTIDE, "run", *options, "--", "bash", "-c", LAUNCH, "-", *pipelines],
                env=clean_environment(**own, **environment),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )
        self.name = self._process.stdout.readline().strip()
        threading.Thread(target=self._count, daemon=True).start()

    def _count(self):
        for line in self._process.stdout:
            name, is_in_store = line.split()
            self.batches[name] += 1
            self.carried[name] += int(is_in_store)

    def said(self):
        return self._log.read_text(errors="replace")

    def _status(self):
        """Leaves it unreaped, so that the id of its group stays ours."""
        ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended and ended.si_status

    def check(self):
        if status := self._status():
            raise Fault(f"crash: a pipeline ended with status {status}")

    def ask_to_end(self):
        self._process.stdin.close()

    def is_running(self):
        return self._status() is None

    def kill(self):
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
