"""Deals out the outages to one job's store, and judges what the job makes of them."""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from soak.cargo import Fault
from soak.outages.job import Job
from soak.outages.pipelines import AHEAD
from support import (
    ALLOWANCE_BYTES,
    EBBTIDE,
    MIB,
    clean_environment,
    is_running,
    kernel_bytes,
    run,
)

STORES = ["private", "private-spilling", "served", "served-spilling"]
# More than can have been in transit, so that some were sent after the fault.
PROGRESS = 2 * AHEAD
NAP_SECONDS = 0.02


def children():
    """With the orphans that we have adopted, such as private keepers."""
    files = Path("/proc/self/task").glob("*/children")
    return [int(pid) for file in files for pid in file.read_text().split()]


class Supervisor:
    def __init__(self, store, pipelines, seed, directory, patience):
        self._dice, self._patience = random.Random(seed), patience
        self._is_served, self._server = store.startswith("served"), None
        self._socket, self._spill_dir = directory / "socket", directory / "spill"
        # Less than is in transit, or far more.
        self._limit_bytes = len(pipelines) * (6 if "spilling" in store else 128) * MIB
        self._options = ["--limit", str(self._limit_bytes)]
        if "spilling" in store:
            self._options += ["--spill-dir", str(self._spill_dir)]
        self._counts, self._doing = collections.Counter(), "at the start"
        self._serve()
        where = (
            ([], {"EBBTIDE_SOCKET": str(self._socket)}) if self._is_served else (self._options, {})
        )
        self.job = Job(pipelines, seed, *where, directory / "log")

    def figures(self):
        batches = {"batches": self.job.batches.total(), "carried": self.job.carried.total()}
        return batches | dict(self._counts)

    def run(self, rounds):
        """Each round has each kind of outage once."""
        outages = [self._pause, self._stop, self._kill, self._stop_and_kill]
        # A private keeper ignores SIGTERM, and nobody but its job can keep it from coming back.
        outages += [self._restart, self._kill_and_stay_away] * self._is_served
        for _ in range(rounds):
            for outage in self._dice.sample(outages, len(outages)):
                keeper = self._await_store()
                time.sleep(self._dice.random() / 4)
                self._doing = f"after {outage.__name__.strip('_')}"
                outage(keeper)
                self._counts[outage.__name__.strip("_")] += 1
        self._await_store()
        self._doing = "at the end"
        self._wind_up()

    def end(self):
        """Ends every process, whatever state it is in."""
        self.job.kill()
        while left := children():
            for pid in left:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    # Outages.

    def _pause(self, keeper):
        os.kill(keeper, signal.SIGSTOP)
        time.sleep(self._dice.random() * 1.5)
        os.kill(keeper, signal.SIGCONT)

    def _stop(self, keeper):
        os.kill(keeper, signal.SIGSTOP)
        self._await_batches()
        os.kill(keeper, signal.SIGCONT)

    def _kill(self, keeper):
        self._end_keeper(keeper, signal.SIGKILL)
        self._serve()

    def _stop_and_kill(self, keeper):
        """So that it dies with requests unanswered."""
        os.kill(keeper, signal.SIGSTOP)
        time.sleep(self._dice.random() / 2)
        self._kill(keeper)

    def _restart(self, keeper):
        self._end_keeper(keeper, signal.SIGTERM)
        self._serve()

    def _kill_and_stay_away(self, keeper):
        self._end_keeper(keeper, signal.SIGKILL)
        self._await_batches()
        self._serve()

    def _end_keeper(self, keeper, how):
        os.kill(keeper, how)
        self._await("hang", lambda: is_running(keeper) and f"the keeper has outlived {how.name}")

    def _serve(self):
        if self._is_served:
            command = [EBBTIDE, "serve", "--socket", self._socket, *self._options]
            options = {"env": clean_environment(), "stderr": subprocess.PIPE, "text": True}
            if self._server:
                self._server.communicate()
            self._server = subprocess.Popen(command, **options)
            if "serving at" not in (line := self._server.stderr.readline()):
                raise Fault(f"crash: {self._doing}, the server did not start: {line}")

    # What must come of them.

    def _await(self, kind, complaint):
        """Counts its own naps and not the clock, so that a stalled machine is no fault."""
        for _ in range(int(self._patience / NAP_SECONDS)):
            self.job.check()
            if not (seen := complaint()):
                return
            time.sleep(NAP_SECONDS)
        raise Fault(f"{kind}: {self._doing}, for {self._patience} s, {seen}")

    def _await_more(self, kind, counts, more, what):
        due = {name: counts[name] + more for name in self.job.pipelines}

        def laggards():
            behind = {name: due[name] - counts[name] for name in due if counts[name] < due[name]}
            return behind and f"these lack so many {what}: {behind}"

        self._await(kind, laggards)

    def _await_batches(self):
        self._await_more("hang", self.job.batches, PROGRESS, "batches")

    def _await_store(self):
        """Every pipeline gets on, and then uses a store. Returns the keeper."""
        self._await_batches()
        self._await_more("no store", self.job.carried, 2, "batches from a store")
        stats = self._stats()
        if stats["limit_bytes"] != self._limit_bytes:
            raise Fault(f"limit ignored: {self._doing}, the limit is {stats['limit_bytes']}")
        if stats["keeper_pid"] not in children():
            raise Fault(f"crash: {self._doing}, the keeper is none of ours")
        self._counts["seen_spilled"] += stats["spilled_bytes"] > 0
        return stats["keeper_pid"]

    def _stats(self):
        where = {"EBBTIDE_SOCKET": str(self._socket)} if self._is_served else {}
        environment = where | {"EBBTIDE_JOB": self.job.name}
        result = run([EBBTIDE, "stats", "--json"], env=environment, check=False)
        if result.returncode:
            raise Fault(f"no store: {self._doing}, {result.stderr}")
        return json.loads(result.stdout)

    def _wind_up(self):
        self.job.ask_to_end()
        self._await("hang", lambda: self.job.is_running() and "the job has not ended")
        self.job.check()
        if self._is_served:
            self._await("leak", self._unreturned)
            self._end_keeper(self._server.pid, signal.SIGTERM)
        self._await("leak", self._processes_left)
        if files := [*self._spill_dir.rglob("*"), *Path("/dev/shm").iterdir()]:
            raise Fault(f"leak: these files are left: {files}")
        if "Traceback" in self.job.said():
            raise Fault("crash: the job printed a traceback")

    def _unreturned(self):
        if objects := self._stats()["objects"]:
            return f"the server has {objects} objects"
        # Demand that came back stays warm for up to a minute.
        run([EBBTIDE, "trim", "--socket", self._socket])
        backed = kernel_bytes(self._server.pid)
        return backed > ALLOWANCE_BYTES and f"the kernel still backs {backed} bytes"

    def _processes_left(self):
        commands = []
        for pid in filter(is_running, children()):
            with contextlib.suppress(OSError):
                commands.append(Path(f"/proc/{pid}/cmdline").read_bytes()[:200])
        return commands and f"these processes are left: {commands}"
