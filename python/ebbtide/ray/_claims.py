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

from ebbtide._errors import ObjectGone
from ebbtide.ray._calls import SILENCE_SECONDS

_CLOSED = "the process that ran its dataset has let go of it"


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


class Loss(NamedTuple):
    """A reader's request to make a block again."""

    task: int
    output: int


@dataclass
class _Mailbox:
    mail: list[Claim | Loss] = field(default_factory=list)
    answers: dict[Loss, asyncio.Future[Any]] = field(default_factory=dict)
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
        mailbox.mail.append(claim)
        mailbox.homes.add(claim.home)
        mailbox.has_news.set()

    async def take(self, number: int) -> list[Claim | Loss]:
        if (mailbox := self._open.get(number)) is None:
            return []
        await mailbox.has_news.wait()
        mailbox.has_news.clear()
        mail, mailbox.mail = mailbox.mail, []
        return mail

    async def ask(self, number: int, loss: Loss) -> list[Any]:
        """Waits for the answer, which is the new block's ref in a list."""
        if (mailbox := self._open.get(number)) is None:
            raise ObjectGone(_CLOSED)
        answer = mailbox.answers.setdefault(loss, asyncio.get_running_loop().create_future())
        # Again and again, since mail is lost with the reply that carries it.
        while not answer.done():
            mailbox.mail.append(loss)
            mailbox.has_news.set()
            await asyncio.wait([answer], timeout=SILENCE_SECONDS)
        if isinstance(answer.result(), str):
            raise ObjectGone(answer.result())
        return list(answer.result())

    def answer(self, number: int, loss: Loss, answer: list[Any] | str) -> None:
        """A string says why there is no new block."""
        if number in self._open and loss in self._open[number].answers:
            self._open[number].answers.pop(loss).set_result(answer)

    def _close(self, number: int) -> None:
        mailbox = self._open.pop(number)
        mailbox.has_news.set()
        for answer in mailbox.answers.values():
            answer.set_result(_CLOSED)
        for home in mailbox.homes:
            self._release_all(home, number)
