"""What the tenants do. The stages sleep, so that a cluster's few cores do not decide the result."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ebbtide._errors import StoreFull
from ebbtide.ray._objects.access import put
from ebbtide.ray._objects.link import current_tenant
from ebbtide.ray._objects.registry import stats
from ebbtide.ray._tenants.benchmark.cluster import Subcluster
from ebbtide.ray._tenants.benchmark.watcher import profile_this_worker
from ebbtide.ray.trim.trim import GIB, MIB

ROWS, ROW_BYTES = 4, 1_000_000
# A tenant's models finish a batch this often, however many it has. Its CPUs are twice as fast.
STEP_SECONDS = 0.2
MOST_WORKERS = 8
MODEL_START_SECONDS = 300
HOARD_PIECE_BYTES, HOARD_PAUSE_SECONDS = 8 * MIB, 0.1
# For each node: this many times Ray's store there, within a bound that spares the disk.
HOARD_STORES, MOST_HOARD_BYTES = 1.5, 8 * GIB

Batch = dict[str, Any]


class Meeting:
    """An actor that starts a trial's tenants together, once their workers are up."""

    def __init__(self) -> None:
        self._arrived: dict[str, set[str]] = collections.defaultdict(set)
        self._started: dict[str, asyncio.Event] = collections.defaultdict(asyncio.Event)
        self._ended: dict[str, asyncio.Event] = collections.defaultdict(asyncio.Event)

    async def arrive(self, trial: str, party: str, parties: int) -> None:
        self._arrived[trial].add(party)
        if len(self._arrived[trial]) == parties:
            self._started[trial].set()
        await self._started[trial].wait()

    async def end(self, trial: str) -> None:
        self._started[trial].set()
        self._ended[trial].set()

    async def ended(self, trial: str) -> None:
        await self._ended[trial].wait()


@dataclass(frozen=True, kw_only=True)
class Role:
    """One tenant's part in one trial."""

    trial: str
    tenant: str
    subcluster: Subcluster
    batches: int
    meeting: Any
    parties: int
    # By node id, or none without a profile.
    watchers: dict[str, Any]

    def arrive(self, party: str) -> None:
        ray.get(self.meeting.arrive.remote(self.trial, party, self.parties))

    def profile(self, stage: str) -> None:
        profile_this_worker(self.watchers, f"{self.trial}-{self.tenant}-{stage}")

    def workers(self, resource: str) -> int:
        return max(1, min(MOST_WORKERS, self.subcluster.total(resource)))

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        """However this tenant ends, nobody goes on waiting for it."""
        try:
            yield
        finally:
            ray.get(self.meeting.end.remote(self.trial))


def _reserved_bytes() -> int:
    return int(ray.get_runtime_context().get_assigned_resources().get("memory", 0))


def prepare(batch: Batch, role: Role) -> Batch:
    role.profile("prepare")
    time.sleep(STEP_SECONDS * role.workers("CPU") / 2)
    ids = batch["id"]
    rows = np.repeat(ids[:, None], ROW_BYTES // ids.itemsize, axis=1)
    return {"id": ids, "row": rows, "reserved_bytes": np.full(len(ids), _reserved_bytes())}


class Model:
    def __init__(self, role: Role) -> None:
        self._role, self._has_arrived = role, False

    def __call__(self, batch: Batch) -> Batch:
        if not self._has_arrived:
            self._role.profile("model")
            self._role.arrive(self._role.tenant)
            self._has_arrived = True
        time.sleep(STEP_SECONDS * self._role.workers("GPU"))
        is_intact = (batch.pop("row") == batch["id"][:, None]).all(axis=1)
        return batch | {"is_intact": is_intact}


def infer(role: Role) -> dict[str, Any]:
    """Batch inference, timed from its first result to its last."""
    from ray import data

    with role.playing():
        # The meeting waits for only one of a tenant's models.
        if role.workers("GPU") > 1:
            data.DataContext.get_current().wait_for_min_actors_s = MODEL_START_SECONDS
        rows = data.range(ROWS * role.batches, override_num_blocks=role.batches)
        rows = rows.map_batches(prepare, batch_size=None, fn_args=[role])
        rows = rows.map_batches(
            Model,
            batch_size=ROWS,
            fn_constructor_args=[role],
            compute=data.ActorPoolStrategy(size=role.workers("GPU")),
            num_cpus=0,
            num_gpus=min(1, role.subcluster.total("GPU")),
        )
        times, intact_ids, reserved_bytes = [], [], 0
        for batch in rows.iter_batches(batch_size=None, prefetch_batches=0):
            times.append(time.perf_counter())
            intact_ids += batch["id"][batch["is_intact"]].tolist()
            reserved_bytes = int(batch["reserved_bytes"][0])
    return {
        "seconds": times[-1] - times[0],
        "is_intact": sorted(intact_ids) == list(range(ROWS * role.batches)),
        "hint_bytes": reserved_bytes or None,
    }


def hoard(role: Role, is_stock: bool) -> dict[str, Any]:
    """Takes all that it can get on each node, until its neighbour has finished."""
    task = ray.remote(num_cpus=0, max_retries=0)(_hoard_here)
    with role.playing():
        futures = [
            task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(role, node, is_stock)
            for node in role.subcluster.nodes
        ]
        hoarded, peaks = zip(*ray.get(futures), strict=True)
        return {"hoarded_bytes": sum(hoarded), "peak_bytes": None if is_stock else sum(peaks)}


def _hoard_here(role: Role, node: dict[str, Any], is_stock: bool) -> tuple[int, int]:
    """The bytes that it got to hold, and its peak in ebbtide."""
    role.profile("hoard")
    wanted_bytes = min(MOST_HOARD_BYTES, HOARD_STORES * node["Resources"]["object_store_memory"])
    count = int(wanted_bytes // HOARD_PIECE_BYTES)
    held: collections.deque[object] = collections.deque(maxlen=count)
    piece = np.ones(HOARD_PIECE_BYTES, np.uint8)

    def take() -> None:
        with contextlib.suppress(StoreFull):
            held.append(ray.put(piece) if is_stock else put(piece, timeout=0))

    for _ in range(count):
        take()
    role.arrive(node["NodeID"])
    ended = role.meeting.ended.remote(role.trial)
    while not ray.wait([ended], timeout=HOARD_PAUSE_SECONDS)[0]:
        take()
    peak_bytes = 0 if is_stock else stats()[node["NodeID"]][current_tenant()]["peak_bytes"]
    return len(held) * HOARD_PIECE_BYTES, peak_bytes
