"""Prints all that a user's program may depend on, a line each. `make surface` runs it in a box.

Everything is read off the installed package and the running command.
"""

import contextlib
import importlib
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import ebbtide
from cgroups import memory_cgroup
from planting import dashboard_of, fetch, holding, holding_named, stuck_loader
from support import EBBTIDE, GIB, MIB, PATIENCE, eventually, run, started

MODULES = ["ebbtide", "ebbtide.k8s", "ebbtide.numpy", "ebbtide.ray", "ebbtide.torch"]
PROTOCOLS = re.compile(r"__(call|contains|enter|exit|getitem|iter|len|next)__")
# Where each table of the configuration begins.
TABLES = {"": "", "tenants.NAME.": "[tenants.a]", "spill.": "[spill]"}
POD = """\
apiVersion: v1
kind: Pod
metadata: {name: a}
spec: {containers: [{name: a, image: pytorch/pytorch}]}
"""


def signature(function):
    """Without the types, which each release of Python spells differently."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ""
    public = [p for p in parameters if p.name != "self" and not p.name.startswith("_")]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in public]))


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ebbtide")]
    for name in {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}:
        if not name.startswith("_") or PROTOCOLS.fullmatch(name):
            member = getattr(cls, name, None)
            is_own_method = inspect.isroutine(member) and not name.startswith("_")
            yield name + (signature(member) if is_own_method else "")


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            yield path + signature(value)
            if inspect.isclass(value):
                yield from (f"{path}.{member}" for member in members(value))
                if issubclass(value, Exception):
                    yield from (f"{path} extends {base.__name__}" for base in value.__bases__)


def flags(*words):
    text, command = run([EBBTIDE, *words, "--help"]).stdout, " ".join(["ebbtide", *words])
    yield f"command {command}"
    for line in re.findall(r"^ {2,6}(-\w|--\w[\w-]*)(?:, (--[\w-]+))?", text, re.MULTILINE):
        yield from (f"command {command} {f}" for f in line if f not in ("", "-h", "--help"))
    # As clap lists them, and as argparse does.
    for listing in re.finditer(
        r"^(?:Commands:\n(  )|  COMMAND\n(    ))(.+\n)+", text, re.MULTILINE
    ):
        for verb in re.findall(rf"^{listing[1] or listing[2]}(\w+)", listing[0], re.MULTILINE):
            if verb != "help":
                yield from flags(*words, verb)


def config_keys(directory):
    """The refusal of an unknown key lists the known ones."""
    for prefix, table in TABLES.items():
        (config := directory / "node.toml").write_text(f"{table}\nzzz = 1\n")
        said = run([EBBTIDE, "serve", "--check", "--config", config], check=False).stderr
        keys = re.findall(r"`(\w+)`", said.partition("expected")[2])
        assert keys, said
        yield from (f"config {prefix}{key}" for key in keys)


def fields(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from fields(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")


def reports(directory):
    """Of a scene in which each list has an entry."""
    socket, orphan = directory / "socket", Path("/dev/shm/left")
    with memory_cgroup(GIB) as cgroup, contextlib.ExitStack() as scene:
        inside = {"preexec_fn": cgroup.enter, "env": {"EBBTIDE_SOCKET": str(socket)}}
        serve = [EBBTIDE, "serve", "--socket", socket, "--limit", "256MiB", "--http", "0"]
        server = scene.enter_context(started(serve, **inside))
        url = dashboard_of(server)
        assert "serving at" in server.stderr.readline()
        scene.enter_context(holding_named(socket, "name", 32 * MIB))
        scene.enter_context(holding("heap = b'x' * (32 << 20)", **inside))
        scene.callback(orphan.unlink)
        run(["fallocate", "-l", 32 * MIB, orphan], **inside)

        scene.enter_context(stuck_loader("Stuck", **inside))
        assert eventually(lambda: "loader_wait_share{" in fetch(url + "metrics"), PATIENCE)

        for command in ["stats", "ls", "trim", "explain", "top", "doctor", "k8s check"]:
            result = run([EBBTIDE, *command.split(), "--json"], check=False, input=POD, **inside)
            yield from fields(json.loads(result.stdout), f"json {command}: ")
        yield from fields(ebbtide.connect(socket).stats(), "python ebbtide.Store.stats()")

        assert eventually(lambda: "ebbtide_store_live_bytes{" in fetch(url + "metrics"), PATIENCE)
        for family in text_string_to_metric_families(fetch(url + "metrics")):
            for sample in family.samples:
                yield f"metric {sample.name}{{{','.join(sample.labels)}}} {family.type}"


def run_report():
    source = """import ebbtide, multiprocessing, torch
ebbtide.cached(bytes)(1)
list(torch.utils.data.DataLoader(range(4), num_workers=1))
pipe = multiprocessing.Pipe()
pipe[0].send(bytes(1 << 16))"""
    report = run([EBBTIDE, "run", "--report", "/dev/stdout", sys.executable, "-c", source]).stdout
    return fields(json.loads(report), "json run --report: ")


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        lines = {*python_names(), *flags(), *config_keys(directory), *reports(directory)}
    print("\n".join(sorted({*lines, *run_report()})))


if __name__ == "__main__":
    main()
