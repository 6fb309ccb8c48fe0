"""Several pipelines at once, each on its own subcluster and within its own quota."""

import contextlib
import functools
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import cloudpickle
from ray.cloudpickle.cloudpickle import list_registry_pickle_by_value

from ebbtide._errors import Error, InvalidInput
from ebbtide.ray._objects import registry
from ebbtide.ray._objects.link import TENANT_VARIABLE
from ebbtide.ray._tenants import placement
from ebbtide.ray._tenants.placement import LABEL

T = TypeVar("T")


class TenantFailed(Error):
    """`failures` has the exception of each tenant that failed, and `results` the others' values."""

    def __init__(self, failures: dict[str, BaseException], results: dict[str, Any]) -> None:
        super().__init__(failures, results)
        self.failures, self.results = failures, results

    def __str__(self) -> str:
        return "\n".join(f"tenant {name!r} failed: {why}" for name, why in self.failures.items())


TenantFailed.__module__ = "ebbtide.ray"


def run_tenants(
    pipelines: Mapping[str, Callable[[], T]],
    *,
    subclusters: Mapping[str, str] | None = None,
    memory: int | None = None,
) -> dict[str, T]:
    """Calls each tenant's function in a process of its own, all at once, and returns their values.

    A tenant's datasets run on the nodes whose `ray-subcluster` label is its name, or its entry in
    `subclusters`. `memory` is the bytes to reserve for each map task or actor that names none.
    If any fails, the others still finish, and then `TenantFailed` is raised.
    """
    if not ray.is_initialized():
        ray.init()
    if not isinstance(pipelines, Mapping) or not all(map(callable, pipelines.values())):
        raise InvalidInput("pipelines must map each tenant's name to a function without arguments")
    labels = {name: name for name in pipelines} | dict(subclusters or {})
    _check(list(pipelines), labels, memory)
    data = sys.modules.get("ray.data")
    context = data and data.DataContext.get_current()
    pickles = {name: _pickled(pipeline) for name, pipeline in pipelines.items()}
    task = _tenant_task()
    futures = {
        name: task.options(
            name=f"tenant {name}",
            label_selector={LABEL: labels[name]},
            # Ray hands it down to all that the pipeline starts.
            runtime_env={"env_vars": {TENANT_VARIABLE: name}},
        ).remote(pickles[name], context, {LABEL: labels[name]}, memory)
        for name in pipelines
    }
    placement.follow({f.task_id().hex(): (name, labels[name]) for name, f in futures.items()})
    results, failures = {}, {}
    try:
        for name, future in futures.items():
            # Apart from `get`, since the pipeline's own exception may be of any class.
            ray.wait([future])
            try:
                results[name] = ray.get(future)
            except ray.exceptions.RayError as error:
                failures[name] = error
    except BaseException:
        for future in futures.values():
            ray.cancel(future, recursive=True)
        raise
    if failures:
        raise TenantFailed(failures, results) from next(iter(failures.values()))
    return results


def _check(names: list[str], labels: dict[str, str], memory: int | None) -> None:
    """Refuses what Ray would leave pending for ever."""
    if memory is not None and (type(memory) is not int or memory <= 0):
        raise InvalidInput(f"memory must be a positive number of bytes, not {memory!r}")
    quotas = registry.ask("plan").tenants if registry.find() else names
    nodes = [node for node in ray.nodes() if node["Alive"]]
    for name, label in labels.items():
        if name not in names:
            raise InvalidInput(f"subclusters names the tenant {name!r}, which has no pipeline")
        if name not in quotas:
            raise InvalidInput(f"{name!r} is not among the tenants given to ebbtide.ray.init")
        own = [node["Resources"] for node in nodes if node["Labels"].get(LABEL) == label]
        if not own:
            raise InvalidInput(f"tenant {name!r} has no node: none is labelled {LABEL}={label}")
        most_bytes = int(max(resources.get("memory", 0) for resources in own))
        if memory is not None and memory > most_bytes:
            raise InvalidInput(
                f"no node of tenant {name!r} has {memory:,} bytes of memory, only {most_bytes:,}"
            )


def _tenant_task() -> Any:
    # Nested, and free of this module's names, so that workers need no ebbtide to load it.
    def run_tenant(pickle: bytes, context: Any, selector: dict[str, str], memory: Any) -> Any:
        from unittest.mock import patch

        from ray.data import DataContext
        from ray.data._internal.execution.operators import map_operator

        context = (context or DataContext.get_current()).copy()
        options = context.execution_options
        options.label_selector = (options.label_selector or {}) | selector
        complete = map_operator._canonicalize_ray_remote_args

        def with_hint(arguments: dict[str, Any]) -> Any:
            if memory is not None and arguments.get("memory") is None:
                arguments = arguments | {"memory": memory}
            return complete(arguments)

        hinted = patch.object(map_operator, complete.__name__, with_hint)
        with DataContext.current(context), hinted:
            return cloudpickle.loads(pickle)()

    return ray.remote(num_cpus=0, max_retries=0)(run_tenant)


def _pickled(pipeline: Callable[[], object]) -> bytes:
    with _travelling(pipeline):
        pickle: bytes = cloudpickle.dumps(pipeline)
    return pickle


@contextlib.contextmanager
def _travelling(pipeline: Any) -> Iterator[None]:
    """Pickles the code of the pipeline's module too, unless that is an installed one."""
    while isinstance(pipeline, functools.partial):
        pipeline = pipeline.func
    module = inspect.getmodule(pipeline)
    file = getattr(module, "__file__", None)
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    with contextlib.ExitStack() as stack:
        is_own = file and not any(map(Path(file).is_relative_to, libraries))
        if module and is_own and module.__name__ not in list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
