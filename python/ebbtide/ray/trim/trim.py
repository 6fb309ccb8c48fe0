"""Give a Ray cluster's unused object-store memory back to the system.

Ray keeps every page that its store ever touched, and punching holes in it from outside would
destroy its allocator's headers. So a task on each node inflates a *balloon*: it puts arrays of
zeros, punches out the pages inside them, which are its own, and drops them.

This file stands alone. It needs Python 3.8, ray[default] 2.9 and NumPy, and nothing of ebbtide.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import logging
import math
import mmap
import os
import socket
import sys
import time
from types import SimpleNamespace as Usage
from typing import Any

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MADV_REMOVE = 9
# More than what Ray adds to an array's own bytes.
OVERHEAD_BYTES = 1024
# The share of the store by which the balloon stays clear of spilling, and of the store's end.
MARGIN = 0.03
WATCH_SECONDS = 0.25


class LeftAlone(Exception):
    """The node is busy, or an assumption does not hold. Arguments: the outcome and the reason."""


def read_usage(node: dict[str, Any]) -> Usage:
    from ray._private.internal_api import node_stats

    reply = node_stats(node["NodeManagerAddress"], node["NodeManagerPort"], False)
    store = reply.store_stats
    counters = ("restored_bytes_total", "cumulative_created_bytes")
    # Ray's own services run for ever, but reserve nothing.
    is_working = any(
        worker.num_running_tasks and not all(r.startswith("node:") for r in worker.used_resources)
        for worker in reply.core_workers_stats
    )
    return Usage(
        used_bytes=store.object_store_bytes_used,
        capacity_bytes=store.object_store_bytes_avail,
        objects=store.num_local_objects,
        spilled_bytes=store.spilled_bytes_total,
        traffic=[getattr(store, name, 0) for name in counters],
        is_working=is_working,
    )


def setting(name: str, default: str) -> str:
    """One of the raylet's settings. Its workers inherit its environment."""
    from ray._private.state import state

    overrides = state.get_system_config()
    return str(overrides.get(name, os.environ.get("RAY_" + name, default))).lower()


def freeing_seconds() -> float:
    """Ray frees in batches, so for this long what has been dropped still counts as used."""
    return max(0, int(setting("free_objects_period_milliseconds", "1000"))) / 1000 + WATCH_SECONDS


def freeing_looks() -> int:
    """How many looks at the store outlast that. A stall uses up only one, however long it is."""
    return math.ceil(freeing_seconds() / WATCH_SECONDS) + 1


def call_libc(name: str, address: int, length: int, last: Any) -> None:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    if function(ctypes.c_void_p(address), ctypes.c_size_t(length), last):
        reason = os.strerror(ctypes.get_errno())
        raise LeftAlone("unsupported", f"the kernel refuses {name} on the store: {reason}")


class Plasma:
    """This process's mapping of the node's store."""

    def __init__(self) -> None:
        import numpy
        import ray

        probe = ray.get(ray.put(numpy.zeros(128 * KIB, "u1")))
        with open("/proc/self/maps", errors="replace") as maps:
            for line in maps:
                span, access, _, device, *rest = line.split(None, 5)
                self.start, self.end = (int(bound, 16) for bound in span.split("-"))
                if self.holds(probe):
                    break
        # Under `run --shm` it is a memory file, which has no mount.
        is_memory_file = rest[-1].startswith("/memfd:plasma")
        if not (is_memory_file or "/plasma" in rest[-1]) or access != "rw-s":
            raise LeftAlone("unsupported", "this Ray does not map its store shared and writable")
        number = ":".join(str(int(part, 16)) for part in device.split(":"))
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            kinds = [m.split(" - ")[1].split()[0] for m in mounts if m.split()[2] == number]
        if "hugetlbfs" in kinds:
            raise LeftAlone("unsupported", "its store is in reserved huge pages")
        if "tmpfs" not in kinds and not is_memory_file:
            raise LeftAlone("unsupported", "its store is a file on disk, not shared memory")

    def holds(self, array: Any) -> bool:
        return bool(self.start <= array.ctypes.data <= self.end - array.nbytes)

    def backed_bytes(self) -> int:
        """By the kernel's account, whichever process touched the pages."""
        import numpy

        pages = numpy.zeros((self.end - self.start) // mmap.PAGESIZE, "u1")
        call_libc("mincore", self.start, self.end - self.start, ctypes.c_void_p(pages.ctypes.data))
        return int(numpy.count_nonzero(pages & 1)) * mmap.PAGESIZE

    def punch(self, array: Any) -> None:
        if not self.holds(array):
            raise LeftAlone("busy", "its store filled up")
        start = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (array.ctypes.data + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        call_libc("madvise", start, end - start, MADV_REMOVE)


class Balloon:
    def __init__(self, node: dict[str, Any], plasma: Plasma, idle: Usage) -> None:
        self.node, self.plasma, self.idle = node, plasma, idle
        # Address, size and ObjectRef.
        self.pieces: list[tuple[int, int, Any]] = []

    def size_bytes(self) -> int:
        return sum(size for _, size, _ in self.pieces)

    def sweep(self, room_bytes: int) -> None:
        """Covers the store's free space, while never holding more than `room_bytes`."""
        capacity, gaps = self.idle.capacity_bytes, self.idle.objects + 1
        piece_bytes = max(128 * KIB, min(32 * MIB, capacity // 512, capacity // (50 * gaps)))
        # Each gap between live objects can waste nearly a piece. Ray spills if one does not fit.
        free_bytes = int(capacity * (1 - MARGIN)) - self.idle.used_bytes
        if self.inflate(piece_bytes, min(room_bytes, free_bytes - gaps * piece_bytes)):
            return
        # Drop every other piece. Larger ones fit none of those holes, and so reach the rest.
        free_bytes -= self.size_bytes() + 3 * gaps * piece_bytes
        self.pieces = sorted(self.pieces, key=lambda piece: piece[0])[::2]
        if self.settle():
            self.inflate(3 * piece_bytes, min(room_bytes - self.size_bytes(), free_bytes))

    def inflate(self, piece_bytes: int, more_bytes: int) -> bool:
        """Returns whether nothing worth having is left."""
        import numpy
        import ray

        zeros = numpy.zeros(piece_bytes - OVERHEAD_BYTES, "u1")
        # Often enough that a job which starts now has the margin to itself.
        between_checks = max(1, self.idle.capacity_bytes // 100 // piece_bytes)
        for count in range(more_bytes // piece_bytes):
            if count % between_checks == 0:
                usage = read_usage(self.node)
                if usage.is_working or self.others_grew(usage):
                    raise LeftAlone("busy", "work arrived meanwhile")
                edge_bytes = 2 * mmap.PAGESIZE * (len(self.pieces) + self.idle.objects)
                if self.plasma.backed_bytes() <= self.idle.used_bytes + edge_bytes + MIB:
                    return True
            ref = ray.put(zeros)
            array = ray.get(ref)
            self.plasma.punch(array)
            self.pieces.append((array.ctypes.data, piece_bytes, ref))
        return False

    def others_grew(self, usage: Usage) -> bool:
        return bool(usage.used_bytes > self.idle.used_bytes + self.size_bytes() + MIB)

    def settle(self) -> bool:
        """Waits for Ray to free the dropped pieces, which it does in batches."""
        deadline = time.monotonic() + 5 + freeing_seconds()
        while self.others_grew(read_usage(self.node)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True


def watch(node: dict[str, Any]) -> Usage:
    """The store's usage, once it has stood still for long enough to be all live objects."""
    usage, enough_looks, still_looks = read_usage(node), freeing_looks(), 0
    for _ in range(5 * enough_looks):
        time.sleep(WATCH_SECONDS)
        earlier, usage = usage, read_usage(node)
        if usage.is_working:
            raise LeftAlone("busy", "tasks are running")
        still_looks = still_looks + 1 if usage == earlier else 0
        if still_looks == enough_looks:
            return usage
    raise LeftAlone("busy", "objects are coming and going")


def trim_node(node: dict[str, Any], is_dry_run: bool) -> dict[str, Any]:
    """Runs on the node."""
    report: dict[str, Any] = {"outcome": "checked" if is_dry_run else "trimmed"}
    plasma = None
    try:
        if setting("preallocate_plasma_memory", "0") in ("1", "true"):
            raise LeftAlone("unsupported", "its store is preallocated on purpose")
        usage = read_usage(node)
        share = min(1.0, float(setting("object_spilling_threshold", "0.8"))) - MARGIN
        ceiling_bytes = int(usage.capacity_bytes * share)
        for _ in range(freeing_looks()):
            if usage.used_bytes >= ceiling_bytes:
                time.sleep(WATCH_SECONDS)
                usage = read_usage(node)
        report.update(capacity_bytes=usage.capacity_bytes, live_bytes=usage.used_bytes)
        # Even the probe could make it spill.
        if usage.used_bytes >= ceiling_bytes:
            raise LeftAlone("busy", "live objects fill its store up to the spilling threshold")
        plasma = Plasma()
        report["before_bytes"] = plasma.backed_bytes()
        usage = watch(node)
        report["live_bytes"] = usage.used_bytes
        if not is_dry_run:
            balloon = Balloon(node, plasma, usage)
            try:
                balloon.sweep(ceiling_bytes - usage.used_bytes)
            finally:
                balloon.pieces.clear()
            balloon.settle()
    except LeftAlone as why:
        report["outcome"], report["reason"] = why.args
    except (ImportError, AttributeError) as error:
        reason = f"it needs ray[default] 2.9 or later, and NumPy: {error}"
        report.update(outcome="unsupported", reason=reason)
    if plasma is not None:
        report["after_bytes"] = plasma.backed_bytes()
    return report


def trim_cluster(is_dry_run: bool) -> list[dict[str, Any]]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # The worker exits afterwards, and its balloon cannot outlast it.
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(trim_node)
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda n: n["NodeID"])
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    futures = [
        task.options(scheduling_strategy=places[index]).remote(node, is_dry_run)
        for index, node in enumerate(nodes)
    ]
    started, reports = time.monotonic(), []
    for index, node in enumerate(nodes):
        report = {"node_id": node["NodeID"], "address": node["NodeManagerAddress"]}
        figures = ("capacity_bytes", "live_bytes", "before_bytes", "after_bytes")
        report.update(dict.fromkeys(("outcome", "reason", *figures)))
        deadline = started + 120 + 10 * node["Resources"].get("object_store_memory", 0) / GIB
        try:
            report.update(ray.get(futures[index], timeout=max(1, deadline - time.monotonic())))
        except ray.exceptions.RayError as error:
            ray.cancel(futures[index], force=True)
            report.update(outcome="failed", reason=str(error).strip().splitlines()[-1])
        reports.append(report)
    return reports


def size_text(nbytes: int | None) -> str:
    if nbytes is None:
        return "-"
    return f"{nbytes / GIB:.1f} GiB" if nbytes >= 10 * GIB else f"{nbytes / MIB:.0f} MiB"


def print_table(reports: list[dict[str, Any]], is_dry_run: bool) -> None:
    row = "{:<10}{:<17}{:>10}{:>10}{:>10}  {}".format
    print(row("node", "address", "before", "after", "live", "outcome"))
    returned_bytes = live_bytes = unused_bytes = 0
    for report in reports:
        before, after, live = (report[key + "_bytes"] for key in ("before", "after", "live"))
        outcome = ": ".join(filter(None, [report["outcome"], report["reason"]]))
        sizes = map(size_text, (before, after, live))
        print(row(report["node_id"][:8], report["address"], *sizes, outcome))
        live_bytes += live or 0
        if after is not None:
            returned_bytes += max(0, before - after)
            unused_bytes += max(0, after - live)
    if is_dry_run:
        print(f"Nothing was changed. {size_text(unused_bytes)} is held but unused.")
    else:
        print(
            f"Returned {size_text(returned_bytes)}. What remains is {size_text(live_bytes)} of "
            f"live objects, and {size_text(unused_bytes)} unused that was out of reach."
        )


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not a Ray address. Give HOST:PORT of the head.")
    return host.strip("[]"), int(port)


def connect(address: str | None, **options: Any) -> None:
    """Joins a running cluster and never starts one. Raises `ConnectionError`."""
    import ray

    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    if address != "auto" and not address.startswith("ray://"):
        try:
            # Ray itself would keep trying for minutes.
            socket.create_connection(split_address(address), timeout=10).close()
        except OSError as error:
            raise ConnectionError(f"no Ray answers at {address!r}: {error}") from None
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except RuntimeError as error:
        raise ConnectionError(str(error)) from None


def main() -> int:
    parser = argparse.ArgumentParser("ebbtide ray trim", description=__doc__.splitlines()[0])
    parser.add_argument("--address", help="HOST:PORT [default: RAY_ADDRESS, or this machine's Ray]")
    parser.add_argument("--dry-run", action="store_true", help="only check and measure")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args()
    try:
        connect(options.address)
    except ValueError as error:
        parser.error(str(error))
    except (ImportError, ConnectionError) as error:
        print(f"ebbtide: {error}", file=sys.stderr)
        if isinstance(error, ImportError) or "mismatch" in str(error):
            print(f"Run {os.path.abspath(__file__)} with the cluster's Python.", file=sys.stderr)
        return 1
    reports = trim_cluster(options.dry_run)
    if options.json:
        print(json.dumps({"nodes": reports}, indent=2))
    else:
        print_table(reports, options.dry_run)
    return int(any(report["reason"] for report in reports))


if __name__ == "__main__":
    sys.exit(main())
