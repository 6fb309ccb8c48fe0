"""`enable_data`, and the hooks that it puts into Ray Data in a process that runs datasets."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray.remote_function import RemoteFunction

from ebbtide._errors import Error
from ebbtide.ray import _ledger, _registry, _submitting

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
    f"{_EXECUTION}.metadata_fetcher": ["InlineMetadataFetcher"],
    f"{_EXECUTION}.streaming_executor": ["StreamingExecutor.execute"],
    f"{_EXECUTION}.operators.map_operator": ["_map_task"],
    f"{_EXECUTION}.operators.actor_pool_map_operator": [
        "ActorPoolMapOperator.start",
        "ActorPoolMapOperator._start_actor",
        "ActorPoolMapOperator._merge_ray_remote_args",
        "ActorPoolMapOperator._map_transformer_ref",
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
    from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator
    from ray.data._internal.execution.streaming_executor import StreamingExecutor

    _ledger.use(_registry.find())
    with _hooking:
        if _is_hooked:
            return
        _is_hooked = True
        _around(StreamingExecutor, "execute", _submitting.execute)
        _around(RemoteFunction, "_remote", _submitting.submit_task)
        _around(ActorPoolMapOperator, "start", _submitting.start_pool)
        _around(ActorPoolMapOperator, "_merge_ray_remote_args", _submitting.note_actor_options)
        _around(ActorPoolMapOperator, "_start_actor", _submitting.start_actor)
        _around(ray.actor.ActorHandle, "_actor_method_call", _submitting.call_actor)
        _around(ray._private.worker, "disconnect", _disconnect)


def _around(owner: object, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, hooked)


def _disconnect(disconnect: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A call to Ray from another thread would then end the process, or start a new Ray.
    _ledger.stop_all()
    return disconnect(*args, **kwargs)
