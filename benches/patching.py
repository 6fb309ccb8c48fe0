"""`ebbtide k8s patch` on ever more documents, beside PyYAML's C parser and emitter."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml

from ebbtide import _native
from harness import heading, row, seconds_per_call, time_text

DEPLOYMENT = """\
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve-{number}
spec:
  selector:
    matchLabels: {{app: serve-{number}}}
  template:
    metadata:
      labels: {{app: serve-{number}}}
    spec:
      containers:
      - name: model  # the one that needs it
        image: example.com/serve:{number}
        args: ["--port=8080", "--workers=4"]
        resources:
          limits:
            memory: 16Gi
        volumeMounts:
        - name: weights
          mountPath: /weights
      volumes:
      - name: weights
        persistentVolumeClaim:
          claimName: weights
"""


def stream(count: int) -> str:
    return "".join(DEPLOYMENT.format(number=number) for number in range(count))


def one_line_list(count: int) -> str:
    items = list(yaml.load_all(stream(count), yaml.CSafeLoader))
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    sys.stdout.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "w") as nowhere:
        for descriptor in saved:
            os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def patch_seconds(texts: list[str], *options: str) -> list[float]:
    """In this process, since Python's start would make the small file look slow."""

    def patcher(path: Path) -> Callable[[], None]:
        def patch() -> None:
            assert _native.main(["ebbtide", "k8s", "patch", *options, str(path)], []) == 0

        return patch

    with tempfile.TemporaryDirectory() as directory, silenced():
        paths = [Path(directory, f"{number}.yaml") for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return seconds_per_call(*map(patcher, paths), rounds=3)


def rewrite_with_pyyaml(text: str) -> str:
    """The usual script. It drops the comments, and checks nothing."""
    documents = list(yaml.load_all(text, yaml.CSafeLoader))
    for document in documents:
        pod = document["spec"]["template"]["spec"]
        pod["containers"][0]["volumeMounts"].append({"name": "dshm", "mountPath": "/dev/shm"})
        pod["volumes"].append({"name": "dshm", "emptyDir": {"medium": "Memory"}})
    return yaml.dump_all(documents, Dumper=yaml.CSafeDumper, sort_keys=False)


def k8s() -> None:
    heading("Patching Deployments", "Ratio")
    for measure, make, options in [
        ("YAML documents", stream, []),
        ("YAML documents, --diff", stream, ["--diff"]),
        ("items of a JSON List", one_line_list, []),
    ]:
        few, many = patch_seconds([make(1_000), make(10_000)], *options)
        peer = f"10 times 1,000: {10 * few:.2f} s"
        row(f"10,000 {measure}", f"{many:.2f} s", peer, many / (10 * few), "<= 1.25")
    text = stream(1_000)
    [ours] = patch_seconds([text])
    [theirs] = seconds_per_call(lambda: rewrite_with_pyyaml(text), rounds=3)
    row("1,000 YAML documents", time_text(ours), f"PyYAML {time_text(theirs)}", theirs / ours)
