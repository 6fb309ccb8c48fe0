"""An actor on each node, which reads Ray's own store there and runs the profiler."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ebbtide._errors import Error
from ebbtide.ray.trim import trim

PR_SET_PTRACER = 0x59616D61
# The stages sleep, so idle threads count. Pausing a worker would add to its time.
PY_SPY_OPTIONS = ("--idle", "--nonblocking", "--rate", "20", "--format", "flamegraph")
PY_SPY_EXIT_SECONDS = 120

_profiled: set[str] = set()


def start_helper(kind: type, node_id: str, *arguments: object) -> Any:
    """An actor that takes nothing from the tenants, and is not among their tasks."""
    actor: Any = ray.remote(kind)
    place = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return actor.options(num_cpus=0, enable_task_events=False, scheduling_strategy=place).remote(
        *arguments
    )


class Watcher:
    def __init__(self, node: dict[str, Any]) -> None:
        self._node = node
        self._plasma = None
        with contextlib.suppress(trim.LeftAlone):
            self._plasma = trim.Plasma()
        self._profilers: dict[str, tuple[subprocess.Popen[str], int]] = {}

    def backed_bytes(self) -> int | None:
        return self._plasma.backed_bytes() if self._plasma else None

    def spilled_bytes(self) -> int:
        return int(trim.read_usage(self._node).spilled_bytes)

    def pid(self) -> int:
        return os.getpid()

    def profile(self, pid: int, name: str) -> None:
        """Returns once py-spy is sampling."""
        places = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
        if not (py_spy := shutil.which("py-spy", path=os.pathsep.join(places))):
            raise Error("a node lacks py-spy, which comes with ray[default]")
        # Without a name, so that nothing is left if the job is killed.
        with tempfile.TemporaryFile() as file:
            graph = os.dup(file.fileno())
        output = f"/proc/self/fd/{graph}"
        # Ray blocks the signal that makes py-spy write its file, and children inherit that.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        process = subprocess.Popen(
            [py_spy, "record", "--pid", str(pid), "--output", output, *PY_SPY_OPTIONS],
            pass_fds=[graph],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert process.stdout
        said = ""
        for line in process.stdout:
            if "Sampling" in line:
                self._profilers[f"{name}-{self._node['NodeID'][:8]}-{pid}.svg"] = process, graph
                return
            said += line
        process.wait()
        os.close(graph)
        raise Error(f"py-spy cannot sample a worker. It needs the right to ptrace. {said.strip()}")

    def flame_graphs(self) -> dict[str, bytes]:
        """Ends the profilers, and returns their files by name."""
        graphs = {}
        while self._profilers:
            name, (process, graph) = self._profilers.popitem()
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=PY_SPY_EXIT_SECONDS)
            graphs[name] = Path(f"/proc/self/fd/{graph}").read_bytes()
            os.close(graph)
        # A worker that ended before its first sample has none.
        return {name: graph for name, graph in graphs.items() if graph}


def profile_this_worker(watchers: dict[str, Any], name: str) -> None:
    watcher = watchers.get(ray.get_runtime_context().get_node_id())
    if watcher and name not in _profiled:
        _profiled.add(name)
        # Under Yama, only an ancestor may look into a process unless it names another.
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(ray.get(watcher.pid.remote())))
        ray.get(watcher.profile.remote(os.getpid(), name))
