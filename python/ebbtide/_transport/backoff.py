"""When to try again."""

import time

_FIRST_SECONDS, _LONGEST_SECONDS = 0.05, 2.0
# Tries that wait for a stopped keeper take at most this share of the time.
_SHARE_OF_TIME = 0.1


class Backoff:
    def __init__(self) -> None:
        self._began = self._not_before = 0.0
        self._pause = _FIRST_SECONDS

    def begin(self) -> bool:
        """Whether it is time for a try."""
        now = time.monotonic()
        if now >= self._not_before:
            self._began = now
        return now >= self._not_before

    def fail(self) -> None:
        now = time.monotonic()
        self._not_before = now + max(self._pause, (now - self._began) / _SHARE_OF_TIME)
        self._pause = min(2 * self._pause, _LONGEST_SECONDS)

    def succeed(self) -> None:
        self._pause = _FIRST_SECONDS
