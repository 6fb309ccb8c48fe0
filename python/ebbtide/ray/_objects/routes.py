"""Which way a ref is leaving or entering this process. Ray does not say, so this asks the stack."""

import contextlib
import enum
import inspect
import traceback
from collections.abc import Iterable
from typing import Any

import ray

_SERIALIZE = ray._private.serialization.SerializationContext.serialize.__code__
_PUT = ray._private.worker.Worker.put_object.__code__
_MAIN_LOOP = ray._private.worker.Worker.main_loop.__code__
_SUBMITTERS = ("ray.actor", "ray.remote_function")


class Route(enum.Enum):
    # An argument, a value for `ray.put`, or the user's own pickle.
    LENT = enum.auto()
    RETURNED = enum.auto()
    # Also whatever is not known to be one of the others, since this route is always safe.
    YIELDED = enum.auto()


def is_driver() -> bool:
    return bool(ray._private.worker.global_worker.mode != ray.WORKER_MODE)


def route() -> Route:
    """Of the value that this thread is pickling."""
    if is_driver():
        return Route.LENT
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if (serializing := next((f for f in frames if f.f_code is _SERIALIZE), None)) is None:
        return Route.LENT
    caller = serializing.f_back
    if caller is None or caller.f_code is _MAIN_LOOP:
        return Route.YIELDED if _may_be_generator() else Route.RETURNED
    is_lent = caller.f_code is _PUT or caller.f_globals.get("__name__") in _SUBMITTERS
    return Route.LENT if is_lent else Route.YIELDED


def _may_be_generator() -> bool:
    """Whether the task that this thread runs may be one. Ray streams only generator functions."""
    worker = ray._private.worker.global_worker
    name = worker.core_worker.get_current_task_function_name().rpartition(".")[2]
    functions: Iterable[Any]
    if (actor := worker.actors.get(worker.actor_id)) is None:
        known = list(worker.function_actor_manager._function_execution_info.values())
        functions = [f.function for f in known if f and f.function_name.endswith(f".{name}")]
    elif worker.core_worker.current_actor_is_asyncio():
        # Its tasks share this thread, so the name may be another's. Async generators use
        # other threads.
        functions = [method for _, method in inspect.getmembers(type(actor), inspect.isfunction)]
    else:
        functions = [getattr(type(actor), name)] if hasattr(type(actor), name) else []
    unwrapped = (inspect.unwrap(f, stop=inspect.isgeneratorfunction) for f in functions)
    return not functions or any(map(inspect.isgeneratorfunction, unwrapped))


def carrier() -> Any:
    """The ObjectRef whose value this thread is unpickling, or `None` for an inlined argument."""
    outer = ray._private.worker.global_worker.get_serialization_context().get_outer_object_ref()
    return None if outer is None or outer.is_nil() else outer


def is_own(object_ref: Any) -> bool:
    core = ray._private.worker.global_worker.core_worker
    with contextlib.suppress(ValueError):
        return core.get_worker_id().binary() in core.get_owner_address(object_ref)
    return False
