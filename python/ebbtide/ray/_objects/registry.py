"""The job's actor that starts an agent on each node that asks for one, and owns them all."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ebbtide._errors import InvalidInput, StoreGone
from ebbtide.ray._objects.agent import ENVIRONMENT, Agent
from ebbtide.ray._objects.calls import (
    NAMESPACE,
    SILENCE_SECONDS,
    START_SECONDS,
    Silent,
    awaited,
    result,
)
from ebbtide.ray._objects.home import Home
from ebbtide.ray._objects.server import DEFAULT_TENANT, Plan, Size

WHO = "the job's registry of stores"

# The handle that keeps it alive, in the process that called `init`.
_owned: Any = None


def _start(kind: type, name: str, node_id: str, argument: object, **options: Any) -> Any:
    actor: Any = ray.remote(kind)
    return actor.options(
        name=name,
        namespace=NAMESPACE,
        num_cpus=0,
        max_concurrency=100_000,
        enable_task_events=False,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        **options,
    ).remote(argument)


class Registry:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._agents: dict[str, tuple[Any, Home, dict[str, str]]] = {}
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def plan(self) -> Plan:
        return self._plan

    async def agent_on(self, node_id: str) -> tuple[Home, dict[str, str]]:
        """A working agent, and its tenants' sockets."""
        async with self._turns[node_id]:
            if not await self._has_agent(node_id):
                home = Home(f"ebbtide-{secrets.token_hex(8)}", node_id)
                environment = {"env_vars": ENVIRONMENT}
                agent = _start(Agent, home.name, node_id, home, runtime_env=environment)
                try:
                    start = partial(agent.start.remote, self._plan)
                    sockets = await awaited(start, str(home), START_SECONDS)
                except BaseException:
                    ray.kill(agent)
                    raise
                self._agents[node_id] = agent, home, sockets
            return self._agents[node_id][1:]

    async def _has_agent(self, node_id: str) -> bool:
        """Raises `Silent` if it is not known. An agent that is only stalled has its objects."""
        if node_id not in self._agents:
            return False
        agent, home, _ = self._agents[node_id]
        try:
            await awaited(agent.ping.remote, str(home))
        except Silent:
            raise
        except StoreGone:
            del self._agents[node_id]
            ray.kill(agent)
            return False
        return True

    async def stop(self) -> None:
        stops = [awaited(agent.stop.remote, str(home)) for agent, home, _ in self._agents.values()]
        await asyncio.gather(*stops, return_exceptions=True)
        for agent, _, _ in self._agents.values():
            ray.kill(agent)

    async def stats(self) -> dict[str, Any]:
        nodes = list(self._agents)
        figures = await asyncio.gather(*map(self._stats_of, nodes))
        return {node: stats for node, stats in zip(nodes, figures, strict=True) if stats}

    async def _stats_of(self, node_id: str) -> Any:
        with contextlib.suppress(KeyError, StoreGone):
            agent, home, _ = self._agents[node_id]
            return await awaited(agent.stats.remote, str(home))
        return None


def _name() -> str:
    return f"ebbtide-job-{ray.get_runtime_context().get_job_id()}"


def find() -> Any:
    """The job's registry, or `None`."""
    with contextlib.suppress(ValueError):
        return ray.get_actor(_name(), NAMESPACE) if ray.is_initialized() else None
    return None


def ask(method: str, *arguments: object) -> Any:
    if (registry := find()) is None:
        raise StoreGone("this Ray job has no stores. Call ebbtide.ray.init() in its driver.")
    call = partial(getattr(registry, method).remote, *arguments)
    return result(call, WHO, START_SECONDS + 2 * SILENCE_SECONDS)


def init(
    *,
    limit: Size = "30%",
    tenants: Mapping[str, Mapping[str, Size]] | None = None,
    retain: float | str | None = None,
) -> None:
    """Gives this Ray job a store on each node, started when the node first needs it.

    `limit` is for each node. `tenants` maps names to their `reserve` and `limit` on each node.
    The stores end with the calling process, or at `shutdown`. Calls `ray.init()` if need be.
    """
    global _owned
    if not isinstance(tenants, Mapping | None):
        raise InvalidInput(f"tenants must map names to quotas, and {tenants!r} does not")
    plan = Plan(limit, retain, {DEFAULT_TENANT: {}, **(tenants or {})})
    plan.check()
    if not ray.is_initialized():
        ray.init()
    if find() is None:
        _owned = _start(Registry, _name(), ray.get_runtime_context().get_node_id(), plan)
    if ask("plan") != plan:
        raise InvalidInput("this job's stores have other settings. Call shutdown() first.")


def shutdown() -> None:
    """Ends the job's stores, with all their objects. Views stay valid."""
    global _owned
    if (registry := find()) is not None:
        # They would follow it anyway, but too late for a `put` after the next `init`.
        with contextlib.suppress(StoreGone):
            result(registry.stop.remote, WHO, 2 * SILENCE_SECONDS)
        ray.kill(registry)
        # Its name is free only a moment later, and `init` must not find it meanwhile.
        deadline = time.monotonic() + SILENCE_SECONDS
        while find() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
    _owned = None


def stats() -> dict[str, dict[str, dict[str, Any]]]:
    """`Store.stats()` by node id and then by tenant, for the nodes that have a store."""
    figures: dict[str, dict[str, dict[str, Any]]] = ask("stats")
    return figures
