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
from typing import Any

import ray

from ebbtide._errors import StoreGone
from ebbtide.ray._agent import Home, agent_at
from ebbtide.ray._calls import result
from ebbtide.ray._claims import Claim, Ticket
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


def submit(num_returns: Any, send: Callable[[Ticket | None], Any]) -> Any:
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
            ledger.follow(ticket.task, outputs)
    return outputs


def stop_all() -> None:
    use(None)
    for ledger in list(_running):
        ledger.stop()


def _most_inline_bytes() -> int:
    name = "max_direct_call_object_size"
    settings = ray._private.state.state.get_system_config()
    return int(settings.get(name) or os.environ.get(f"RAY_{name}") or 100 << 10)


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
        # The claims on each output that is in scope, by task and output.
        self._live: dict[tuple[int, int], list[Claim]] = {}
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

    def follow(self, task: int, outputs: Any) -> None:
        """`outputs` is a generator, a ref, a list of refs, or `None`."""
        end = functools.partial(self._changes.put, (self._end, task))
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

    def _follow(self, task: int, output: int, ref: Any) -> None:
        self._changes.put((self._hand_out, task, output))
        ray._private.worker.global_worker.core_worker.add_object_out_of_scope_callback(
            ref, lambda _: self._changes.put((self._drop, task, output))
        )

    def _begin(self, task: int) -> None:
        self._unread[task] = 0

    def _hand_out(self, task: int, output: int) -> None:
        self._unread[task] = output + 1
        self._live[task, output] = self._early[task].pop(output, [])

    def _end(self, task: int) -> None:
        del self._unread[task]
        self._freed += itertools.chain(*self._early.pop(task, {}).values())

    def _drop(self, task: int, output: int) -> None:
        self._freed += self._live.pop((task, output))

    def _file(self, claim: Claim) -> None:
        if (claim.task, claim.output) in self._live:
            self._live[claim.task, claim.output].append(claim)
        elif claim.task in self._unread and claim.output >= self._unread[claim.task]:
            self._early[claim.task][claim.output].append(claim)
        else:
            self._freed.append(claim)

    def _run(self) -> None:
        take = functools.partial(self._registry.take_claims.remote, self._mailbox)
        mail, seconds = take(), IDLE_SECONDS
        while not self._is_stopped:
            is_idle = not self._apply_changes(seconds)
            seconds = IDLE_SECONDS
            if ray.wait([mail], timeout=0)[0]:
                try:
                    # Behind the changes, among which is the beginning of each claim's task.
                    for claim in ray.get(mail):
                        self._changes.put((self._file, claim))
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
