"""A running `ebbtide serve --config`, and processes of its tenants."""

import contextlib
import json
import os
import signal
import tempfile
import time
from pathlib import Path

import ebbtide
from support import EBBTIDE, PATIENCE, need, run, started

# Users that need not exist.
UIDS = {"a": 61001, "b": 61002, "c": 61003}


class Node:
    def __init__(self, directory):
        self.directory = directory
        self.config = directory / "node.toml"
        self.server = None

    def socket(self, tenant):
        return self.directory / tenant / "store.sock"

    def write(self, limit, *, more="", **tenants):
        """Each tenant is a dict of its keys."""
        lines = [f'limit = "{limit}"', more]
        for name, keys in tenants.items():
            keys = {"socket": str(self.socket(name)), "uids": [UIDS[name]]} | keys
            lines += [f"[tenants.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in keys.items())]
        self.config.write_text("\n".join(lines))
        self.tenants = list(tenants)

    @contextlib.contextmanager
    def running(self, prefix=(), **options):
        command = [*prefix, EBBTIDE, "serve", "--config", self.config]
        with started(command, **options) as self.server:
            for _ in self.tenants:
                assert "serving at" in (line := self.said()), line
            yield self

    def said(self):
        return self.server.stderr.readline()

    def reload(self, *, losing_objects=False):
        """Returns what the server says, up to its verdict."""
        self.server.send_signal(signal.SIGUSR1 if losing_objects else signal.SIGHUP)
        said = ""
        while "reloaded" not in said:
            line = self.said()
            assert line, said
            said += line
        return said

    def stats(self, tenant):
        return json.loads(run([EBBTIDE, "stats", "--json", "--socket", self.socket(tenant)]).stdout)

    def join(self, tenant, uid=None):
        """Makes the calling process, an actor, into the tenant's user, and connects."""
        become(uid or UIDS[tenant])
        return ebbtide.connect(self.socket(tenant))


def become(uid):
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)


@contextlib.contextmanager
def new_node():
    need(os.geteuid() == 0, "root, to run processes as several users")
    # What is imported on first use may be out of another user's reach.
    with ebbtide.connect(limit="1MiB") as store:
        store.get(store.put([store.create(1).seal()]))
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        yield Node(Path(directory))


def repeat_until_refused(add, cause=""):
    """Returns the first StoreFull that names `cause`. A slow disk gives others, which pass."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            add()
        except ebbtide.StoreFull as error:
            if cause in str(error):
                return str(error)
            if time.monotonic() > deadline:
                raise


def fill(store, nbytes, *, at_least=0, until=""):
    """Returns the refs, and the error that ended it.

    The first `at_least` wait for room, which another tenant may be slow to give up.
    """
    refs = []

    def add():
        timeout = PATIENCE / 2 if len(refs) < at_least else 0
        refs.append(store.create(nbytes, "uint8", timeout=timeout).seal())

    return refs, repeat_until_refused(add, until)
