"""What the adapters tell the user: warnings, and the counts behind `ebbtide run --summary`."""

import multiprocessing
import os
import warnings

import _ebbtide_hooks
from ebbtide import _native

_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Warns in the program's main process only, since its workers would all say the same."""
    if topic in _warned:
        return
    _warned.add(topic)
    if topic != "fallback":
        _ebbtide_hooks.report(f"notice {message}")
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    if is_starting or multiprocessing.current_process().daemon:
        return
    if topic == "fallback":
        _ebbtide_hooks.report("warned of a fallback")
    warn(message)


def warn(message: str) -> None:
    """Warns in any process."""
    # Raising here, under `-W error`, would lose a batch.
    try:
        warnings.warn_explicit(message, RuntimeWarning, "ebbtide", 0, "ebbtide")
    except RuntimeWarning as warning:
        warnings.showwarning(warning, RuntimeWarning, "ebbtide", 0)


def count_bypassed(reason: str, nbytes: int) -> None:
    """Counts one batch's payload that takes another route than the store. Not for small messages.

    `reason` is a clause that says which route and why. Its figures may vary from call to call.
    """
    _native.count_bypassed(reason, nbytes)


def note_partial(adapter: str, consequence: str, is_known: bool = False) -> None:
    """Says that an adapter could patch only a part of what it meant to.

    What `is_known` of an old release, and documented, goes only into the summary.
    """
    message = f"{adapter} is only partly adapted: {consequence}"
    if is_known:
        _ebbtide_hooks.report(f"notice {message}")
    else:
        warn_once(message, message)


os.register_at_fork(after_in_child=_native.count_afresh)
