"""An agent's tokens: tiny ObjectRefs that it owns. An object lives while any of its own does."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray


class Tokens:
    def __init__(self, free: Callable[[str], None]) -> None:
        """`free(key)` is called when the key's last token has gone out of scope."""
        self._free = free
        self._numbers = itertools.count()
        # Those in scope, by number. A blank one has no key.
        self._keys: dict[int, str | None] = {}
        self._counts: Counter[str] = Counter()
        self._awaited: dict[int, asyncio.Event] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def issue(self) -> tuple[int, Any]:
        """A blank token, with its number."""
        number, token = next(self._numbers), ray.put(b"")
        self._keys[number] = None
        later = asyncio.get_running_loop().call_soon_threadsafe
        core = ray._private.worker.global_worker.core_worker
        core.add_object_out_of_scope_callback(token, lambda _: later(self._drop, number))
        return number, token

    def bind(self, number: int, key: str) -> None:
        """Does nothing to a token that is bound already, or has gone."""
        if self._keys.get(number, key) is None:
            self._keys[number] = key
            self._counts[key] += 1

    async def dropped(self, number: int) -> None:
        if number in self._keys:
            await self._awaited.setdefault(number, asyncio.Event()).wait()

    def _drop(self, number: int) -> None:
        if event := self._awaited.pop(number, None):
            event.set()
        if key := self._keys.pop(number):
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]
                self._free(key)
