"""Calls to our actors, with ebbtide's errors in place of Ray's."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from ebbtide._errors import Error, StoreGone

NAMESPACE = "ebbtide"
# As long as a store itself may stay silent.
SILENCE_SECONDS = 30
# A new actor has to wait for a worker, and perhaps for the job's environment to be installed.
START_SECONDS = 600
RETRY_SECONDS = 0.5


class Silent(StoreGone):
    """The actor has not answered, but Ray has not found it dead. Its objects may well return."""


@contextlib.contextmanager
def _translated(who: str) -> Iterator[None]:
    """Leaves no exception in a cycle, which would keep the callers' refs and views."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, Error):
            raise copy.copy(error.cause) from None
        raise
    except TimeoutError:
        raise Silent(f"{who} does not answer. Its objects stay, so try again.") from None
    except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
        error.__traceback__ = None
        raise StoreGone(f"{who} has been lost, with its objects") from error


def _seconds_until(deadline: float | None) -> float | None:
    if deadline is not None and deadline <= time.monotonic():
        raise TimeoutError
    return deadline and deadline - time.monotonic()


def result(send: Callable[[], Any], who: str, seconds: float | None = SILENCE_SECONDS) -> Any:
    """The answer to `send()`, which is sent again for as long as the actor is out of reach."""
    deadline = seconds and time.monotonic() + seconds
    with _translated(who):
        while True:
            try:
                return ray.get(send(), timeout=_seconds_until(deadline))
            except ray.exceptions.ActorUnavailableError as error:
                error.__traceback__ = None
            time.sleep(RETRY_SECONDS)


async def awaited(
    send: Callable[[], Any], who: str, seconds: float | None = SILENCE_SECONDS
) -> Any:
    """As `result`, for our actors themselves."""
    with _translated(who):
        async with asyncio.timeout(seconds):
            while True:
                with contextlib.suppress(ray.exceptions.ActorUnavailableError):
                    return await send()
                await asyncio.sleep(RETRY_SECONDS)
