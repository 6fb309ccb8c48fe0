"""`enable_data`, and the hooks that it puts into Ray Data in a process that runs datasets."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray.remote_function import RemoteFunction

from ebbtide._errors import Error
from ebbtide.ray import _blocks, _ledger, _registry
from ebbtide.ray._claims import Ticket

_EXECUTION = "ray.data._internal.execution"
# What is not public, and cannot be done without.
_INTERNALS = {
    "ray._raylet": [
        "CoreWorker.add_object_out_of_scope_callback",
        "CoreWorker.get_current_task_attempt_number",
        "ObjectRefGenerator._next_sync",
    ],
    "ray._private.worker": ["disconnect"],
    "ray._private.state": ["state.get_system_config"],
    "ray.actor": ["ActorHandle._actor_method_call"],
    "ray.remote_function": ["RemoteFunction._remote"],
    "ray.data": ["DataContext.execution_callback_classes"],
    f"{_EXECUTION}.execution_callback": ["ExecutionCallback"],
    f"{_EXECUTION}.metadata_fetcher": ["_PREFETCH_ON_THREAD"],
    f"{_EXECUTION}.operators.actor_pool_map_operator": [
        "ActorPoolMapOperator.start",
        "_MapWorker.submit",
    ],
}

_hooking = threading.Lock()
_is_hooked = False


def enable_data() -> None:
    """Makes Ray Data carry its large blocks in this job's stores, until `shutdown`.

    Call it before creating datasets. If the job has no stores, it calls `init()` first.
    """
    _check_internals()
    from ray.data import DataContext

    from ebbtide.ray._data_callback import CarryBlocks

    if _registry.find() is None:
        _registry.init()
    _registry.ask("enable_data")
    callbacks = DataContext.get_current().custom_execution_callback_classes
    if CarryBlocks not in callbacks:
        callbacks.append(CarryBlocks)
    hook()


def _check_internals() -> None:
    # A missing pandas or pyarrow is Ray Data's to report.
    importlib.import_module("ray.data")
    for module, names in _INTERNALS.items():
        for name in names:
            try:
                functools.reduce(getattr, name.split("."), importlib.import_module(module))
            except (ImportError, AttributeError):
                raise Error(
                    f"enable_data needs {module}.{name}, which Ray {ray.__version__} does not "
                    "have. It is tested on Ray 2.61. Without the call, Ray Data works as usual."
                ) from None


def hook() -> None:
    """From now on, Ray Data's tasks get a ticket from this process, if the job wants that."""
    global _is_hooked
    from ray.data._internal.execution import metadata_fetcher
    from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator

    _ledger.use(_registry.find())
    with _hooking:
        if _is_hooked:
            return
        _is_hooked = True
        _around(RemoteFunction, "_remote", _submit_task)
        _around(ray.actor.ActorHandle, "_actor_method_call", _call_actor)
        _around(ActorPoolMapOperator, "start", _start_pool)
        _around(ray._private.worker, "disconnect", _disconnect)
        # The other fetcher budgets by the size of what is in Ray's store, which is only a stub.
        metadata_fetcher._PREFETCH_ON_THREAD = False


def _around(owner: object, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, hooked)


def _submit_task(
    submit: Any, task: Any, /, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    def send(ticket: Ticket | None) -> Any:
        if ticket is None:
            return submit(task, args, kwargs, *rest, **options)
        return submit(_twin(task), [ticket, *(args or ())], kwargs, *rest, **options)

    if not task._function_name.startswith("ray.data."):
        return send(None)
    return _ledger.submit(options.get("num_returns"), send)


def _twin(task: Any) -> Any:
    if not hasattr(task, "_ebbtide_twin"):
        function = _blocks.carrying(task._function)
        task._ebbtide_twin = RemoteFunction(task._language, function, None, task._default_options)
    return task._ebbtide_twin


def _call_actor(call: Any, actor: Any, method: str, /, *rest: Any, **options: Any) -> Any:
    if method != "submit" or "carries_blocks" not in actor._ray_method_signatures:
        return call(actor, method, *rest, **options)
    kwargs = options.pop("kwargs") or {}
    return _ledger.submit(
        options["num_returns"],
        lambda ticket: call(
            actor, method, *rest, kwargs=kwargs | {"ebbtide_ticket": ticket}, **options
        ),
    )


def _start_pool(start: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    worker = operator._map_worker_cls
    if not issubclass(worker, _blocks.CarryingWorker):
        operator._map_worker_cls = type(worker.__name__, (_blocks.CarryingWorker, worker), {})
    return start(operator, *args, **kwargs)


def _disconnect(disconnect: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A call to Ray from another thread would then end the process, or start a new Ray.
    _ledger.stop_all()
    return disconnect(*args, **kwargs)
