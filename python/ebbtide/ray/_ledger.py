"""Decides when a block is freed, in the process that submitted its task.

That process owns the task's ObjectRefs, so it alone knows for sure whether anyone can still reach
an output. A token nested in the output would not do: Ray can miss it if the output is yielded, or
if the worker is killed.
"""

import contextlib
import functools
import itertools
import os
import queue
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from ebbtide._errors import StoreGone
from ebbtide.ray._agent import Home, agent_at
from ebbtide.ray._calls import result
from ebbtide.ray._claims import Claim, Loss, Ticket
from ebbtide.ray._lineage import Lineage, Recipe, remake
from ebbtide.ray._link import current_tenant
from ebbtide.ray._registry import WHO

# How often an idle ledger looks in its mailbox, and how soon it looks again after finding mail.
IDLE_SECONDS, BUSY_SECONDS = 0.25, 0.005

# Reentrant, since a garbage collection may finish a dataset, and so submit tasks, anywhere.
_lock = threading.RLock()
_registry: Any = None
_current: "Ledger | None" = None
_running: "weakref.WeakSet[Ledger]" = weakref.WeakSet()


def use(registry: Any) -> None:
    """Names the job's registry as it is now, or `None`."""
    global _registry, _current
    with _lock:
        if registry is None or registry != _registry:
            _registry, _current = registry, None


def is_in_use() -> bool:
    return _registry is not None


def submit(
    send: Callable[[Ticket | None], Any],
    num_returns: Any,
    lineage: Lineage | None,
    recipe: Recipe | None,
) -> Any:
    """Follows the outputs that `send(ticket)` returns. A job that carries no blocks gets `None`."""
    global _registry, _current
    with _lock:
        if _current is None and _registry is not None:
            with contextlib.suppress(StoreGone):
                if mailbox := result(_registry.open_mailbox.remote(), WHO):
                    _current = Ledger(_registry, *mailbox)
            if _current is None:
                _registry = None
        ledger = _current
        ticket = ledger.issue(num_returns) if ledger else None
    outputs = None
    try:
        outputs = send(ticket)
    finally:
        if ledger and ticket:
            ledger.follow(_Task(ticket.task, lineage, recipe), outputs)
    return outputs


def stop_all() -> None:
    use(None)
    for ledger in list(_running):
        ledger.stop()


def _most_inline_bytes() -> int:
    name = "max_direct_call_object_size"
    settings = ray._private.state.state.get_system_config()
    return int(settings.get(name) or os.environ.get(f"RAY_{name}") or 100 << 10)


class _Task(NamedTuple):
    number: int
    lineage: Lineage | None
    recipe: Recipe | None


@dataclass(slots=True)
class _Entry:
    """An output that is in scope."""

    recipe: Recipe | None
    claims: list[Claim]
    # Its stand-in in Ray's store, once it has been lost.
    remade: Any = None


class Ledger:
    """Closes when nothing is left in it, so that an idle worker can exit.

    Its thread alone touches the tables. Others queue their changes, which is safe in a finalizer.
    """

    def __init__(self, registry: Any, mailbox: int, token: Any) -> None:
        self._registry, self._mailbox, self._token = registry, mailbox, token
        self._stub_bytes = _most_inline_bytes()
        self._numbers = itertools.count()
        self._changes: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        # For each task that may hand out more outputs, the first that it has not, and the claims
        # on those.
        self._unread: dict[int, int] = {}
        self._early: defaultdict[int, defaultdict[int, list[Claim]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._live: dict[tuple[int, int], _Entry] = {}
        self._freed: list[Claim] = []
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="ebbtide-ledger", daemon=True)
        _running.add(self)
        self._thread.start()

    def issue(self, num_returns: Any) -> Ticket:
        task = next(self._numbers)
        self._changes.put((self._begin, task))
        registry_id = self._registry._actor_id.hex()
        return Ticket(
            registry_id, self._mailbox, task, current_tenant(), num_returns, self._stub_bytes
        )

    def follow(self, task: _Task, outputs: Any) -> None:
        """`outputs` is a generator, a ref, a list of refs, or `None`."""
        end = functools.partial(self._changes.put, (self._end, task.number))
        if isinstance(outputs, ray.ObjectRefGenerator):
            outputs.__class__ = _Stream
            outputs.on_output = functools.partial(self._follow, task)
            weakref.finalize(outputs, end)
            return
        refs = [outputs] if isinstance(outputs, ray.ObjectRef) else outputs or []
        for output, ref in enumerate(refs):
            self._follow(task, output, ref)
        end()

    def stop(self) -> None:
        self._is_stopped = True
        self._changes.put((lambda: None,))
        self._thread.join()

    def _follow(self, task: _Task, output: int, ref: Any) -> None:
        if task.lineage:
            task.lineage.add(ref.binary(), task.recipe, output)
        self._changes.put((self._hand_out, task, output))
        ray._private.worker.global_worker.core_worker.add_object_out_of_scope_callback(
            ref, lambda id: self._changes.put((self._drop, task, output, id))
        )

    def _begin(self, task: int) -> None:
        self._unread[task] = 0

    def _hand_out(self, task: _Task, output: int) -> None:
        self._unread[task.number] = output + 1
        claims = self._early[task.number].pop(output, [])
        self._live[task.number, output] = _Entry(task.recipe, claims)

    def _end(self, task: int) -> None:
        del self._unread[task]
        self._freed += itertools.chain(*self._early.pop(task, {}).values())

    def _drop(self, task: _Task, output: int, id: bytes) -> None:
        self._freed += self._live.pop((task.number, output)).claims
        if task.lineage:
            task.lineage.remove(id)

    def _file(self, claim: Claim) -> None:
        if entry := self._live.get((claim.task, claim.output)):
            entry.claims.append(claim)
        elif claim.task in self._unread and claim.output >= self._unread[claim.task]:
            self._early[claim.task][claim.output].append(claim)
        else:
            self._freed.append(claim)

    def _remake(self, loss: Loss) -> None:
        answer: list[Any] | str = "it has been freed"
        if entry := self._live.get(loss):
            try:
                if entry.remade is None:
                    for output, ref in remake(entry.recipe, loss.output).items():
                        if (sibling := self._live.get((loss.task, output))) and not sibling.remade:
                            sibling.remade = ref
                answer = [entry.remade]
            # Whatever it is, the reader must hear of it, and this thread must go on.
            except Exception as error:
                answer = str(error)
        self._registry.answer.remote(self._mailbox, loss, answer)

    def _run(self) -> None:
        take = functools.partial(self._registry.take_mail.remote, self._mailbox)
        mail, seconds = take(), IDLE_SECONDS
        while not self._is_stopped:
            is_idle = not self._apply_changes(seconds)
            seconds = IDLE_SECONDS
            if ray.wait([mail], timeout=0)[0]:
                try:
                    # Behind the changes, among which is the beginning of each claim's task.
                    for item in ray.get(mail):
                        handle = self._file if isinstance(item, Claim) else self._remake
                        self._changes.put((handle, item))
                    seconds = BUSY_SECONDS
                except ray.exceptions.ActorDiedError:
                    break
                except ray.exceptions.RayError:
                    # Ending here would free blocks that are in use.
                    pass
                mail = take()
            self._release()
            if is_idle and self._closes():
                break
        self._retire()

    def _apply_changes(self, seconds: float) -> bool:
        """Returns whether there were any."""
        try:
            first = self._changes.get(timeout=seconds)
        except queue.Empty:
            return False
        rest = [self._changes.get() for _ in range(self._changes.qsize())]
        for change, *arguments in [first, *rest]:
            change(*arguments)
        return True

    def _release(self) -> None:
        keys: defaultdict[Home, list[str]] = defaultdict(list)
        while self._freed:
            claim = self._freed.pop()
            keys[claim.home].append(claim.key)
        for home in keys:
            with contextlib.suppress(StoreGone):
                agent_at(home).release.remote(self._mailbox, keys[home])

    def _closes(self) -> bool:
        with _lock:
            is_empty = not self._unread and not self._live and self._changes.empty()
            if is_empty:
                self._retire()
            return is_empty

    def _retire(self) -> None:
        global _current
        with _lock:
            _current = None if _current is self else _current
        self._token = None


class _Stream(ray.ObjectRefGenerator):  # type: ignore[misc]
    on_output: Callable[[int, Any], None]
    _count = 0

    def _next_sync(self, timeout_s: float | None = None) -> Any:
        ref = super()._next_sync(timeout_s)
        if not ref.is_nil():
            self.on_output(self._count, ref)
            self._count += 1
        return ref
