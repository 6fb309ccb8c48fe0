"""How the process that submitted a task hears of the blocks that the task has stored.

An agent posts a *claim* for each block to that process's mailbox in the registry, and keeps the
block until it is told otherwise, or until the mailbox closes. No step depends on a clock.
"""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray


class Ticket(NamedTuple):
    """Lets one task store its outputs."""

    registry_id: str
    mailbox: int
    task: int
    tenant: str
    num_returns: int | str | None
    stub_bytes: int


class Claim(NamedTuple):
    task: int
    output: int
    # The `Home` of the agent that keeps the block.
    home: Any
    key: str


@dataclass
class _Mailbox:
    claims: list[Claim] = field(default_factory=list)
    homes: set[Any] = field(default_factory=set)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class Mailboxes:
    def __init__(self, release_all: Callable[[Any, int], None]) -> None:
        """`release_all(home, mailbox)` tells an agent that a mailbox has closed."""
        self._release_all = release_all
        self._numbers = itertools.count()
        self._open: dict[int, _Mailbox] = {}

    def open(self) -> tuple[int, Any]:
        """A mailbox, which closes when its token is dropped or the token's holder dies."""
        number, token = next(self._numbers), ray.put(b"")
        self._open[number] = _Mailbox()
        later = asyncio.get_running_loop().call_soon_threadsafe
        core = ray._private.worker.global_worker.core_worker
        core.add_object_out_of_scope_callback(token, lambda _: later(self._close, number))
        return number, token

    def post(self, number: int, claim: Claim) -> None:
        if (mailbox := self._open.get(number)) is None:
            self._release_all(claim.home, number)
            return
        mailbox.claims.append(claim)
        mailbox.homes.add(claim.home)
        mailbox.has_news.set()

    async def take(self, number: int) -> list[Claim]:
        if (mailbox := self._open.get(number)) is None:
            return []
        await mailbox.has_news.wait()
        mailbox.has_news.clear()
        claims, mailbox.claims = mailbox.claims, []
        return claims

    def _close(self, number: int) -> None:
        mailbox = self._open.pop(number)
        mailbox.has_news.set()
        for home in mailbox.homes:
            self._release_all(home, number)
