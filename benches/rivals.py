"""Every other store beside ebbtide: speed, and memory held after a burst.

With CHART set to a path, also draws the README's chart there.
"""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import peers
from harness import KIB, MIB, array_at, meminfo_bytes, seconds_per_call, size_text, time_text

SIZES = (4 * KIB, MIB, 16 * MIB, 256 * MIB)
BURST_OBJECTS = 2048
# How to start each, and the folder of packages that it needs, if they clash with the others'.
STORES = {
    "ebbtide": (peers.ebbtide_store, None),
    "iceoryx2": (peers.iceoryx2_store, None),
    "Plasma": (peers.plasma_store, "plasma"),
    "Vineyard": (functools.partial(peers.vineyard_store, trims=False), "vineyard"),
    "Vineyard, trimming": (functools.partial(peers.vineyard_store, trims=True), "vineyard"),
    "Ray": (peers.ray_store, None),
    "shared_memory": (peers.shared_memory_segments, None),
}


def measure(name: str) -> dict[str, Any]:
    before = meminfo_bytes("Shmem")
    with STORES[name][0]() as peer:
        peer.burst(array_at(MIB, 0), BURST_OBJECTS)
        time.sleep(5)
        held_mib = max(meminfo_bytes("Shmem") - before, 0) / MIB
        with peers.ebbtide_store() as ours:
            # Half a page in, where no store's destination slows the copy.
            arrays = (array_at(nbytes, 2 * KIB) for nbytes in SIZES)
            times = [seconds_per_call(peer.round_trip(x), ours.round_trip(x)) for x in arrays]
    return {"held_mib": held_mib, "seconds": times}


def measure_apart(name: str) -> dict[str, Any]:
    packages = STORES[name][1]
    path = {"PYTHONPATH": str(Path(sys.prefix, packages))} if packages else {}
    command = [sys.executable, __file__, name]
    done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    assert done.returncode == 0, f"{name} failed: {done.stderr}"
    return json.loads(done.stdout.splitlines()[-1])


def stores() -> None:
    print("\n### Put, get and release, and in brackets how many times ebbtide's time that is\n")
    print("| Store |", " | ".join(map(size_text, SIZES)), "| MiB held after a burst |")
    print("| --- " * (len(SIZES) + 2) + "|")
    points = {}
    for name in STORES:
        result = measure_apart(name)
        cells = [
            time_text(theirs) + ("" if name == "ebbtide" else f" ({ratio_text(theirs / ours)})")
            for theirs, ours in result["seconds"]
        ]
        print(f"| {name} |", " | ".join(cells), f"| {result['held_mib']:,.0f} |", flush=True)
        theirs, ours = result["seconds"][SIZES.index(MIB)]
        points[name] = result["held_mib"], 1.0 if name == "ebbtide" else ours / theirs
    if path := os.environ.get("CHART"):
        draw(points, path)


def ratio_text(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2f}"


def draw(points: dict[str, tuple[float, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, (held_mib, speed) in points.items():
        colour, is_left = "#0b7285" if name == "ebbtide" else "#6c757d", held_mib < 1024
        axes.plot(held_mib, speed, "o", color=colour)
        label = {"ha": "left" if is_left else "right", "va": "center", "color": colour}
        offset = {"xytext": (8 if is_left else -8, 0), "textcoords": "offset points"}
        axes.annotate(name, (held_mib, speed), **label, **offset)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("MiB still held 5 s after 2 GiB was put and dropped")
    axes.set_ylabel("Speed of put, get and release\nof 1 MiB (ebbtide is 1)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
