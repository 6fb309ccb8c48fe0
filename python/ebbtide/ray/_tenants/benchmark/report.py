"""What was measured, the verdict, and how both are printed."""

import json
from dataclasses import asdict, dataclass

from ebbtide.ray._tenants.placement import Placement
from ebbtide.ray.trim.trim import MIB, size_text

MOST_OVERHEAD = 1.15
GREEDY_LIMIT_BYTES = 64 * MIB
# As `git bisect run` reads them.
EXIT_STATUSES = {"good": 0, "bad": 1, "unknown": 125}
MOST_MISPLACED_SHOWN = 5


@dataclass(kw_only=True)
class Run:
    """One tenant in one trial. Sizes are sums over its nodes."""

    tenant: str
    subcluster: str
    nodes: int
    seconds: float | None = None
    is_intact: bool | None = None
    hint_bytes: int | None = None
    hoarded_bytes: int | None = None
    peak_bytes: int | None = None
    leftover_bytes: int | None = None
    ray_store_bytes: int | None
    ray_spilled_bytes: int


@dataclass(kw_only=True)
class Trial:
    name: str
    runs: list[Run]
    placement: Placement


@dataclass
class Report:
    trials: list[Trial]
    # Why the benchmark did not get to its end.
    trouble: str | None = None

    def overhead(self) -> float | None:
        slowest = {t.name: max(run.seconds or 0 for run in t.runs) for t in self.trials}
        return slowest["together"] / slowest["solo"] if "together" in slowest else None

    def verdict(self) -> tuple[str, list[str]]:
        """With its reasons. A fault that was seen counts, whatever went wrong afterwards."""
        if faults := self._faults():
            return "bad", faults
        doubts = [trial.placement.incomplete for trial in self.trials] + [self.trouble]
        return "unknown" if any(doubts) else "good", list(filter(None, doubts))

    def _faults(self) -> list[str]:
        faults = []
        if (overhead := self.overhead()) and overhead > MOST_OVERHEAD:
            faults.append(f"the overhead is {overhead:.3f}, above {MOST_OVERHEAD}")
        for trial in self.trials:
            if misplaced := trial.placement.misplaced:
                faults.append(f"{trial.name}: {len(misplaced)} tasks were misplaced")
            for run in trial.runs:
                if run.is_intact is False:
                    faults.append(f"{trial.name}: {run.tenant} got wrong rows")
                has_quota = (trial.name, run.tenant) == ("shared", "greedy")
                most_bytes = max(run.peak_bytes or 0, run.hoarded_bytes or 0)
                if has_quota and most_bytes > run.nodes * GREEDY_LIMIT_BYTES:
                    faults.append(f"{trial.name}: {run.tenant} went beyond its quota")
        return faults

    def json(self) -> str:
        verdict, reasons = self.verdict()
        trials = list(map(asdict, self.trials))
        return json.dumps(
            {"verdict": verdict, "reasons": reasons, "overhead": self.overhead(), "trials": trials},
            indent=2,
        )

    def text(self) -> str:
        lines = [*self._table(), ""] if self.trials else []
        if overhead := self.overhead():
            lines.append(f"Overhead: the slower of two took {overhead:.2f} times as long as one.")
        if placements := [trial.placement for trial in self.trials]:
            misplaced = [task for placement in placements for task in placement.misplaced]
            checked = sum(placement.checked for placement in placements)
            lines.append(f"Placement: {len(misplaced)} of {checked} tasks misplaced.")
            lines += [
                f"  {task.name!r} of {task.tenant} {task.reason} (node {task.node_id[:8]})"
                for task in misplaced[:MOST_MISPLACED_SHOWN]
            ]
        verdict, reasons = self.verdict()
        return "\n".join([*lines, f"Verdict: {verdict}", *(f"  {why}" for why in reasons)])

    def _table(self) -> list[str]:
        row = "{:<10}{:<8}{:>8}{:>10}{:>10}{:>10}{:>13}{:>10}  {}".format
        sizes = ("hoarded", "peak", "leftover", "Ray's store", "spilled")
        return [row("trial", "tenant", "time", *sizes, "subcluster")] + [
            row(
                trial.name,
                run.tenant,
                "-" if run.seconds is None else f"{run.seconds:.1f} s",
                *map(size_text, (run.hoarded_bytes, run.peak_bytes, run.leftover_bytes)),
                *map(size_text, (run.ray_store_bytes, run.ray_spilled_bytes)),
                run.subcluster,
            )
            for trial in self.trials
            for run in trial.runs
        ]
