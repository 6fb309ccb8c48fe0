"""Calls to our actors: a bounded wait, and ebbtide's errors in place of Ray's."""

import asyncio
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import ray

from ebbtide._errors import Error, StoreGone

NAMESPACE = "ebbtide"
# As long as a store itself may stay silent.
SILENCE_SECONDS = 30
# A new actor has to wait for a worker, and perhaps for the job's environment to be installed.
START_SECONDS = 600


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
        raise StoreGone(f"{who} does not answer") from None
    except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
        error.__traceback__ = None
        raise StoreGone(f"{who} has been lost, with its objects") from error


def result(future: Any, who: str, seconds: float | None = SILENCE_SECONDS) -> Any:
    with _translated(who):
        return ray.get(future, timeout=seconds)


async def awaited(future: Any, who: str, seconds: float | None = SILENCE_SECONDS) -> Any:
    with _translated(who):
        return await asyncio.wait_for(future, seconds)
