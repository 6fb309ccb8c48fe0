"""Where the tenants' tasks really ran, by Ray's own records."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import ray

from ebbtide._errors import InvalidInput

LABEL = "ray-subcluster"
HEAD_RESOURCE = "node:__internal_head__"
# Workers report their tasks once a second.
REPORT_SECONDS = 1.5
PATIENCE_SECONDS = 30
# Ray Data's bookkeeping. Each is one actor for the whole cluster, and touches no block.
SHARED_ACTORS = (
    "_AutoscalingCoordinatorActor.",
    "_StatsActor.",
    "_StatsSummaryActor.",
    "_UsageCollectionActor.",
    "ActorLocationTracker.",
    "AutoscalingRequester.",
)

# The latest run: for each pipeline's task, its tenant and subcluster.
_roots: dict[str, tuple[str, str]] = {}


@dataclass(frozen=True, kw_only=True)
class Misplaced:
    """A task that ran where its tenant's may not, and why."""

    tenant: str
    task_id: str
    name: str
    node_id: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Placement:
    """True if every task is accounted for, and none was misplaced."""

    checked: int
    misplaced: list[Misplaced]
    incomplete: str | None

    def __bool__(self) -> bool:
        return not self.misplaced and self.incomplete is None


Misplaced.__module__ = Placement.__module__ = "ebbtide.ray"


def follow(roots: dict[str, tuple[str, str]]) -> None:
    global _roots
    _roots = roots


def verify_placement() -> Placement:
    """Checks each task of the latest `run_tenants`. It needs the cluster's dashboard."""
    if not _roots or not ray.is_initialized():
        raise InvalidInput("there is nothing to verify: call run_tenants first")
    tasks, incomplete = _settled_tasks()
    nodes = {node["NodeID"]: node for node in ray.nodes()}
    placed = [(root, task) for root, task in tasks if task.node_id]
    misplaced = [
        Misplaced(
            tenant=_roots[root][0],
            task_id=task.task_id,
            name=task.name,
            node_id=task.node_id,
            reason=reason,
        )
        for root, task in placed
        if (reason := _fault(nodes.get(task.node_id), _roots[root][1]))
    ]
    return Placement(checked=len(placed), misplaced=misplaced, incomplete=incomplete)


def _fault(node: dict[str, Any] | None, subcluster: str) -> str | None:
    if node is None:
        return "ran on a node that Ray has forgotten"
    if HEAD_RESOURCE in node["Resources"]:
        return "ran on the head"
    label = node["Labels"].get(LABEL)
    if label is None:
        return "ran on a node of no subcluster"
    return None if label == subcluster else f"ran in the subcluster {label!r}"


def _settled_tasks() -> tuple[list[tuple[str, Any]], str | None]:
    """The run's tasks once the records stop changing, and why they may not be all."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    earlier = None
    while True:
        is_late = any(map(_has_more_to_report, _roots))
        listed, incomplete = _list_tasks()
        tasks = _descendants(listed)
        seen = {(task.task_id, task.attempt_number, task.node_id) for _, task in tasks}
        ended = {task.task_id for _, task in tasks if task.state in ("FINISHED", "FAILED")}
        is_late |= any(map(_lacks_its_node, (task for _, task in tasks)))
        if incomplete or (seen == earlier and ended >= set(_roots) and not is_late):
            return tasks, incomplete
        if time.monotonic() > deadline:
            return (
                tasks,
                f"Ray's records of the run were still unfinished after {PATIENCE_SECONDS} s",
            )
        earlier = seen
        time.sleep(REPORT_SECONDS)


def _has_more_to_report(root: str) -> bool:
    """A worker reports the tasks that it started, and only after them where its log ended."""
    from ray.util.state import get_task

    try:
        task = get_task(root, address=ray.get_runtime_context().gcs_address)
    # Listing the tasks will say what is wrong.
    except Exception:
        return False
    log = task and task.state != "FAILED" and task.task_log_info
    return bool(log and "stdout_start" in log and "stdout_end" not in log)


def _lacks_its_node(task: Any) -> bool:
    return task.state in ("RUNNING", "FINISHED") and not task.node_id


def _list_tasks() -> tuple[list[Any], str | None]:
    from ray.util.state import common, list_tasks

    limit = common.RAY_MAX_LIMIT_FROM_API_SERVER
    context = ray.get_runtime_context()
    query = {"filters": [("job_id", "=", context.get_job_id())], "limit": limit}
    tasks, incomplete = [], None
    for is_strict in (True, False):
        try:
            tasks = list_tasks(context.gcs_address, **query, raise_on_missing_output=is_strict)
            break
        # Ray raises plain exceptions too, such as for a missing dashboard.
        except Exception as error:
            incomplete = incomplete or f"Ray did not list all tasks: {error}"
    if len(tasks) >= limit:
        incomplete = f"Ray lists only {limit:,} of the job's tasks"
    # A constructor's record names no node, but its actor's does.
    actors = ray._private.state.actors(job_id=ray.JobID.from_hex(context.get_job_id()))
    for task in filter(_lacks_its_node, tasks):
        if task.type == "ACTOR_CREATION_TASK" and task.actor_id in actors:
            task.node_id = actors[task.actor_id]["Address"]["NodeID"]
    return tasks, incomplete


def _descendants(tasks: list[Any]) -> list[tuple[str, Any]]:
    """Each attempt that descends from a pipeline, with that pipeline's task."""
    children = defaultdict(list)
    for task in tasks:
        if not (task.actor_id and task.func_or_class_name.startswith(SHARED_ACTORS)):
            children[task.parent_task_id].append(task)
    found = [(task.task_id, task) for task in tasks if task.task_id in _roots]
    for root, task in found:
        found += [(root, child) for child in children.pop(task.task_id, [])]
    return found
