"""Ray Data's tasks as the workers run them: with their outputs stored, or for one lost output."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Generator
from typing import Any

from ebbtide.ray._blocks import stored
from ebbtide.ray._claims import Ticket


def carrying(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same task with a ticket as its first argument."""

    def yields(ticket: Ticket, /, *args: Any, **kwargs: Any) -> Any:
        return (yield from _stream(ticket, function(*args, **kwargs)))

    def returns(ticket: Ticket, /, *args: Any, **kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if inspect.isgenerator(value):
            return _stream(ticket, value)
        if ticket.num_returns in (None, 1):
            return stored(ticket, 0, value)
        return tuple(stored(ticket, *output) for output in enumerate(value))

    return yields if inspect.isgeneratorfunction(function) else returns


class CarryingWorker:
    """Comes before the class of a pool's actors."""

    def submit(self, *args: Any, ebbtide_ticket: Ticket | None = None, **kwargs: Any) -> Any:
        outputs = super().submit(*args, **kwargs)  # type: ignore[misc]
        yield from _stream(ebbtide_ticket, outputs) if ebbtide_ticket else outputs


def _stream(ticket: Ticket, outputs: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    reply = None
    with contextlib.closing(outputs):
        for output in itertools.count():
            try:
                reply = yield stored(ticket, output, outputs.send(reply))
            except StopIteration as end:
                return end.value


def one_output(generate: Callable[..., Any]) -> Callable[..., Any]:
    """A task that returns the output whose number is its first argument, or else `None`."""

    def pick(number: int, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.closing(generate(*args, **kwargs)) as outputs:
            return next(itertools.islice(outputs, number, None), None)

    return pick


def one_output_of_pool(number: int, transformer: Any, context: Any, *args: Any, **kw: Any) -> Any:
    from ray.data import DataContext
    from ray.data._internal.execution.operators.map_operator import _map_task

    with DataContext.current(context):
        transformer.init()
        return one_output(_map_task)(number, transformer, context, *args, **kw)
