"""Stands between Ray Data and Ray: gives each task a ticket, and notes how to run it again."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.remote_function import RemoteFunction

from ebbtide.ray import _ledger, _tasks
from ebbtide.ray._claims import Ticket
from ebbtide.ray._lineage import Lineage, Rerun

# The block's reader waits meanwhile, with its own resources. These might be the last.
_UNRESERVED = {"num_cpus": 0, "memory": None, "_generator_backpressure_num_objects": None}
_PLACING = ("runtime_env", "label_selector", "scheduling_strategy")


def execute(execute: Any, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    from ray.data._internal.execution.metadata_fetcher import InlineMetadataFetcher

    if _ledger.is_in_use():
        # The usual one budgets by the size of what is in Ray's store, which is only a stub.
        executor._metadata_fetcher = InlineMetadataFetcher()
        # An executor is also the thread that submits its tasks.
        executor._ebbtide_lineage = Lineage(executor)
    return execute(executor, *args, **kwargs)


def submit_task(
    submit: Any, task: Any, /, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    def send(ticket: Ticket | None) -> Any:
        if ticket is None:
            return submit(task, args, kwargs, *rest, **options)
        twin = _variant(task, _tasks.carrying)
        return submit(twin, [ticket, *(args or ())], kwargs, *rest, **options)

    def rerun(output: int, args: list[Any], kwargs: dict[str, Any]) -> dict[int, Any]:
        again = options | _UNRESERVED
        if task._is_generator and options.get("num_returns") in (None, "streaming"):
            again["num_returns"] = 1
            one = _variant(task, _tasks.one_output)
            return {output: submit(one, [output, *args], kwargs, *rest, **again)}
        refs = submit(task, args, kwargs, *rest, **again)
        return dict(enumerate(refs)) if isinstance(refs, list) else {0: refs}

    if not task._function_name.startswith("ray.data."):
        return send(None)
    may_rerun = options.get("max_retries") != 0 and _needs_only_cpus(options)
    return _submit(send, options, rerun if may_rerun else None, args, kwargs)


def start_pool(start: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    worker = operator._map_worker_cls
    if not issubclass(worker, _tasks.CarryingWorker):
        operator._map_worker_cls = type(worker.__name__, (_tasks.CarryingWorker, worker), {})
    return start(operator, *args, **kwargs)


def note_actor_options(merge: Any, operator: Any, /) -> Any:
    # Merging again would call the user's `ray_remote_args_fn` once more.
    operator._ebbtide_actor_options = dict(options := merge(operator))
    return options


def start_actor(start: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    started = start(operator, *args, **kwargs)
    if issubclass(operator._map_worker_cls, _tasks.CarryingWorker):
        started[0]._ebbtide_rerun = _rerun_of_pool(operator)
    return started


def call_actor(call: Any, actor: Any, method: str, /, *rest: Any, **options: Any) -> Any:
    if method != "submit" or "_ebbtide_rerun" not in vars(actor):
        return call(actor, method, *rest, **options)
    kwargs = options.pop("kwargs") or {}

    def send(ticket: Ticket | None) -> Any:
        return call(actor, method, *rest, kwargs=kwargs | {"ebbtide_ticket": ticket}, **options)

    return _submit(send, options, actor._ebbtide_rerun, options["args"], kwargs)


def _submit(send: Any, options: Any, rerun: Rerun | None, args: Any, kwargs: Any) -> Any:
    lineage = getattr(threading.current_thread(), "_ebbtide_lineage", None)
    recipe = lineage.recipe(rerun, args, kwargs) if lineage and rerun else None
    return _ledger.submit(send, options.get("num_returns"), lineage, recipe)


def _rerun_of_pool(operator: Any) -> Rerun | None:
    """In a task, since the pool may be gone by then, or held up by the reader."""
    options = operator._ebbtide_actor_options
    if not options.get("max_restarts") or not _needs_only_cpus(options):
        return None
    if (options | operator._ray_actor_task_remote_args).get("max_task_retries") == 0:
        return None
    again = {key: options[key] for key in _PLACING if key in options} | {"name": operator.name}
    transformer = operator._map_transformer_ref
    return lambda output, args, kwargs: {
        output: _pool_task().options(**again).remote(output, transformer, *args, **kwargs)
    }


@functools.cache
def _pool_task() -> Any:
    # The worker keeps the pool's callable, so it must run nothing else.
    return ray.remote(num_cpus=0, max_calls=1)(_tasks.one_output_of_pool)


def _needs_only_cpus(options: Mapping[str, Any]) -> bool:
    return not options.get("num_gpus") and not options.get("resources")


def _variant(task: Any, wrap: Callable[[Any], Any]) -> Any:
    variants = vars(task).setdefault("_ebbtide_variants", {})
    if wrap not in variants:
        function = wrap(task._function)
        for name in ("__module__", "__name__", "__qualname__"):
            setattr(function, name, getattr(task._function, name))
        variants[wrap] = RemoteFunction(task._language, function, None, task._default_options)
    return variants[wrap]
