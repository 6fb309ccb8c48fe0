"""A node's `ebbtide serve`: its configuration, and its process."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ebbtide._errors import InvalidInput, StoreGone
from ebbtide._process import memfd
from ebbtide._store.connect import size_text

Size = int | str
DEFAULT_TENANT = "default"

# SIGTERM arrives when the parent dies, however it dies.
_COMMAND = """\
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
if os.getppid() == int(sys.argv.pop(1)):
    from _ebbtide_command import main
    sys.exit(main())"""


@dataclass(frozen=True)
class Plan:
    limit: Size
    retain: float | str | None
    tenants: Mapping[str, Mapping[str, Size]]

    def sockets(self, prefix: str) -> dict[str, str]:
        return {name: f"{prefix}-{number}" for number, name in enumerate(self.tenants)}

    def check(self) -> None:
        """Raises `InvalidInput` now for what every node would refuse later."""
        # A share of this machine's memory says nothing of the other nodes'.
        is_share = re.fullmatch(r"(100|[1-9]\d?)%", str(self.limit))
        plan = replace(self, limit="4TiB") if is_share else self
        with plan._start("/run/ebbtide", "--check") as process:
            assert process.stderr
            said = process.stderr.read()
        if process.returncode != 0:
            raise InvalidInput(_complaint(said))

    def serve(self, prefix: str) -> "subprocess.Popen[str]":
        """Returns once the sockets exist. The process ends with the calling thread."""
        process = self._start(prefix)
        assert process.stderr
        said = ""
        for line in process.stderr:
            if "serving at" in line:
                return process
            said += line
        raise (InvalidInput if process.wait() == 2 else StoreGone)(
            f"the node's store cannot start: {_complaint(said)}"
        )

    def _start(self, prefix: str, *options: str) -> "subprocess.Popen[str]":
        with open(memfd.create("plan"), "w", encoding="utf-8") as file:
            file.write(self._toml(prefix))
            file.flush()
            serve = ["serve", "--config", f"/proc/self/fd/{file.fileno()}", *options]
            return subprocess.Popen(
                [sys.executable, "-P", "-c", _COMMAND, str(os.getpid()), *serve],
                pass_fds=[file.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                # Out of reach of the SIGKILL for a worker's group, so that it removes its sockets.
                start_new_session=True,
            )

    def _toml(self, prefix: str) -> str:
        lines = [f"limit = {_quoted(size_text(self.limit))}"]
        if self.retain is not None:
            lines.append(f"retain = {_quoted(self.retain)}")
        for name, socket in self.sockets(prefix).items():
            quota = self.tenants[name]
            is_quota = isinstance(quota, Mapping) and set(quota) <= {"reserve", "limit"}
            if not isinstance(name, str) or not is_quota:
                raise InvalidInput(
                    f"{name!r}: {quota!r} is not a tenant's name with its quota. "
                    "Write, for one, 'vision': {'reserve': '1GiB', 'limit': '4GiB'}."
                )
            lines += [f"[tenants.{_quoted(name)}]", f"socket = {_quoted(socket)}"]
            lines += [f"{key} = {_quoted(size_text(size))}" for key, size in quota.items()]
        return "\n".join(lines) + "\n"


def _quoted(value: object) -> str:
    return json.dumps(str(value), ensure_ascii=False)


def _complaint(said: str) -> str:
    """The reason for a refusal, without warnings and the place in a file that no user wrote."""
    complaint = re.sub(r"(?m)^ebbtide: warning: .*\n", "", said)
    return re.sub(r"^ebbtide: (/proc/self/fd/\d+(, line \d+)?: )?", "", complaint.strip())
