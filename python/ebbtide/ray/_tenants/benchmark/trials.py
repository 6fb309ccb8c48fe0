"""The trials, one after another, in one Ray job."""

import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from ebbtide.ray._objects import registry
from ebbtide.ray._tenants.benchmark.cluster import Subcluster, two_subclusters
from ebbtide.ray._tenants.benchmark.report import GREEDY_LIMIT_BYTES, Run, Trial
from ebbtide.ray._tenants.benchmark.watcher import Watcher, start_helper
from ebbtide.ray._tenants.benchmark.workload import Meeting, Role, hoard, infer
from ebbtide.ray._tenants.placement import verify_placement
from ebbtide.ray._tenants.running import run_tenants
from ebbtide.ray.trim.trim import GIB, MIB

QUOTAS: dict[str, dict[str, int]] = {
    "solo.first": {},
    "together.first": {},
    "together.second": {},
    "shared.modest": {},
    "shared.greedy": {"limit": GREEDY_LIMIT_BYTES},
}
LEFTOVER_SECONDS = 10
# Of each node's store, once it has gone back.
EMPTY_BYTES = MIB


class Benchmark:
    def __init__(self, batches: int, memory: int | None, profiles: Path | None) -> None:
        self._batches, self._memory, self._profiles = batches, memory, profiles
        self._first, self._second = two_subclusters()
        self._first.check(memory)
        self._second.check(memory)
        self._meeting = start_helper(Meeting, ray.get_runtime_context().get_node_id())
        self._watchers = {
            node["NodeID"]: start_helper(Watcher, node["NodeID"], node)
            for node in self._first.nodes + self._second.nodes
        }
        self.trials: list[Trial] = []

    def steps(self) -> Iterator[str]:
        """Fills `trials`, and says each step before it takes it."""
        yield "starting the tenants"
        registry.init(limit=GIB, tenants=QUOTAS)
        shared = {"modest": self._first, "greedy": self._first}
        for name, step, tenants in [
            ("solo", "one tenant alone", {"first": self._first}),
            ("together", "two together", {"first": self._first, "second": self._second}),
            ("shared", "beside a greedy tenant", shared),
        ]:
            yield step
            self._run(name, tenants)
            # The verdict is settled, or out of reach.
            if not self.trials[-1].placement:
                break
        yield "waiting for the memory to go back"
        self._read_leftovers()
        registry.shutdown()
        # Last, since a node without `run --ray` keeps what this touches.
        if self.trials[-1].placement:
            yield "beside a greedy tenant, with no quota"
            self._run("stock", shared)

    def _run(self, trial: str, tenants: dict[str, Subcluster]) -> None:
        role = functools.partial(
            Role,
            trial=trial,
            batches=self._batches,
            meeting=self._meeting,
            parties=sum(len(on.nodes) if name == "greedy" else 1 for name, on in tenants.items()),
            watchers=self._watchers if self._profiles else {},
        )
        greedy = functools.partial(hoard, is_stock=trial == "stock")
        spilled_before = {name: self._total("spilled_bytes", on) for name, on in tenants.items()}
        results = run_tenants(
            {
                f"{trial}.{name}": functools.partial(
                    greedy if name == "greedy" else infer, role(tenant=name, subcluster=on)
                )
                for name, on in tenants.items()
            },
            subclusters={f"{trial}.{name}": on.label for name, on in tenants.items()},
            memory=self._memory,
        )
        runs = [
            Run(
                tenant=name,
                subcluster=on.label,
                nodes=len(on.nodes),
                ray_store_bytes=self._total("backed_bytes", on),
                ray_spilled_bytes=self._total("spilled_bytes", on) - spilled_before[name],
                **results[f"{trial}.{name}"],
            )
            for name, on in tenants.items()
        ]
        self._save_profiles()
        self.trials.append(Trial(name=trial, runs=runs, placement=verify_placement()))

    def _total(self, figure: str, subcluster: Subcluster) -> Any:
        watchers = [self._watchers[node["NodeID"]] for node in subcluster.nodes]
        figures = ray.get([getattr(watcher, figure).remote() for watcher in watchers])
        return None if None in figures else sum(figures)

    def _save_profiles(self) -> None:
        if self._profiles:
            for graphs in ray.get([w.flame_graphs.remote() for w in self._watchers.values()]):
                for name, graph in graphs.items():
                    (self._profiles / name).write_bytes(graph)

    def _read_leftovers(self) -> None:
        deadline = time.monotonic() + LEFTOVER_SECONDS
        subclusters = (self._first, self._second)
        while True:
            left = {on.label: self._total("backed_bytes", on) for on in subclusters}
            most_bytes = max((left[on.label] or 0) / len(on.nodes) for on in subclusters)
            if most_bytes <= EMPTY_BYTES or time.monotonic() > deadline:
                break
            time.sleep(0.25)
        for trial in self.trials:
            for run in trial.runs:
                run.leftover_bytes = left[run.subcluster]
