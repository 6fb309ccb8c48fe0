"""Memory of known kinds and sizes, in a box where no other test's processes or stores show."""

import contextlib
import functools
import json
import os
import re
import sys
import textwrap
import urllib.request

import pytest

from support import EBBTIDE, ROOT, boxed, run, started

INSIDE = "TEST_IS_BOXED"
# Markup, a terminal's controls, a shell's, a metric's, and a reversal of the line.
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J\x9b$(touch x)'\"\\\n\u202e"


def in_a_box(test):
    """Runs the test, and all that it starts, with its own processes, /dev/shm and network."""

    @functools.wraps(test)
    def wrapper(*arguments, **fixtures):
        if INSIDE in os.environ:
            return test(*arguments, **fixtures)
        this_test = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        inner = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            this_test,
        ]
        environment = {INSIDE: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "no_proxy": "*"}
        report = run([*boxed(), *inner], env=environment, cwd=ROOT).stdout
        if skipped := re.search(r"^SKIPPED .*?: (.*)", report, re.MULTILINE):
            pytest.skip(skipped[1])
        assert "1 passed" in report

    return wrapper


@contextlib.contextmanager
def holding(source, *arguments, prefix=(), **options):
    """A Python that has run `source`, and keeps what that made."""
    source = textwrap.dedent(source) + "\nprint('.', flush=True); input()"
    with started([*prefix, sys.executable, "-c", source, *arguments], **options) as process:
        assert process.stdout.readline() == ".\n", process.stderr.read()
        yield process


def cache_file(nbytes):
    """Reading a hole in a file on disk fills the page cache, and writes nothing."""
    on_disk = str(ROOT) if os.access(ROOT, os.W_OK) else "/tmp"
    return f"""
        import tempfile
        cached = tempfile.TemporaryFile(dir={on_disk!r}); cached.truncate({nbytes})
        for _ in range(2):
            cached.seek(0)
            while cached.read(1 << 20): pass
    """


def holding_named(socket, name, nbytes):
    """The name is near the start of its command line too."""
    put = f"ebbtide.connect(argv[2]).put(bytes({nbytes}), name=argv[1])"
    source = f"import ebbtide; from sys import argv; ref = {put}"
    return holding(source, name, socket)


def stuck_loader(name, *flags, **options):
    """A job whose loader, over a class of that name, never gives its first batch."""
    source = """import sys, time, torch
kind = type(sys.argv[1], (list,), {"__getitem__": lambda *_: time.sleep(600)})
list(torch.utils.data.DataLoader(kind([0])))"""
    return started([EBBTIDE, "run", *flags, sys.executable, "-c", source, name], **options)


def explain(*, command=EBBTIDE, **options):
    report = json.loads(run([command, "explain", "--json"], **options).stdout)
    for account in filter(None, [report, report["cgroup"]]):
        categories = account["categories"]
        assert sum(categories.values()) == account["total_bytes"]
        assert sum(segment["bytes"] for segment in account["segments"]) == categories["shared"]
        assert sum(process["bytes"] for process in account["processes"]) == categories["heap"]
    return report


def only(entries, **wanted):
    found = [entry for entry in entries if wanted.items() <= entry.items()]
    assert len(found) == 1, f"{wanted} in {entries}"
    return found[0]


def about(nbytes):
    return pytest.approx(nbytes, rel=0.02)


def is_inert(text):
    return not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", text)


def dashboard_of(process):
    """The address that a command with `--http` announces."""
    line = process.stderr.readline()
    assert "dashboard at" in line, line
    return re.search(r"http://\S+/", line)[0]


def fetch(url):
    with urllib.request.urlopen(url) as response:
        return response.read().decode()
