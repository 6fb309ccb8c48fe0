"""What the adapters tell the user: warnings, and the counts behind `ebbtide run --summary`."""

import multiprocessing
import warnings

import _ebbtide_hooks

_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Warns in the program's main process only, since its workers would all say the same."""
    if topic in _warned:
        return
    _warned.add(topic)
    if topic != "fallback":
        _ebbtide_hooks.report(f"fallback 0 {message}")
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    if is_starting or multiprocessing.current_process().daemon:
        return
    # Raising here, under `-W error`, would lose a batch.
    try:
        warnings.warn_explicit(message, RuntimeWarning, "ebbtide", 0, "ebbtide")
    except RuntimeWarning as warning:
        warnings.showwarning(warning, RuntimeWarning, "ebbtide", 0)


def count_batch(nbytes: int, fallback: str | None) -> None:
    if _ebbtide_hooks.wants_counts:
        _ebbtide_hooks.report(f"carried {nbytes}" if fallback is None else f"fallback 1 {fallback}")


def count_bypassed(reason: str, nbytes: int) -> None:
    """Counts one batch's payload that takes another route than the store. Not for small messages.

    `reason` is a clause that says which route and why. Its figures may vary from call to call.
    """
    count_batch(nbytes, reason)


def note_partial(adapter: str, consequence: str) -> None:
    """Says that an adapter could patch only a part of what it meant to."""
    warn_once(f"{adapter}: {consequence}", f"{adapter} is only partly adapted: {consequence}")
