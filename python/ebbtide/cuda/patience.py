"""When to give up an unused registration."""

# Unused blocks are unregistered when the program has used none for this long,
IDLE_SECONDS = 2.0
# or each after this long. A loader's blocks take turns, so each rests for many steps.
SURPLUS_SECONDS = 10.0
# Both grow to this for demand that comes back. Beside a longer step, registering costs nothing.
_LONGEST_REST_SECONDS = 30.0


class Patience:
    """Learns how long blocks rest between uses, from those that were given up too soon."""

    def __init__(self) -> None:
        self._used_at = 0.0
        self._learned_seconds = 0.0
        # The last use of the block that expired last, until another is registered.
        self._expired_used_at: float | None = None

    def note_use(self, now: float) -> None:
        self._used_at = now

    def note_expiry(self, used_at: float) -> None:
        self._expired_used_at = used_at

    def note_registration(self, now: float) -> None:
        if self._expired_used_at is not None:
            rest_seconds, self._expired_used_at = now - self._expired_used_at, None
            has_come_back = rest_seconds < _LONGEST_REST_SECONDS
            self._learned_seconds = min(2 * rest_seconds, _LONGEST_REST_SECONDS) * has_come_back

    def has_run_out(self, used_at: float, now: float) -> bool:
        """For a block that was last used at `used_at`."""
        is_idle = now > self._used_at + max(IDLE_SECONDS, self._learned_seconds)
        return is_idle or now > used_at + max(SURPLUS_SECONDS, self._learned_seconds)
