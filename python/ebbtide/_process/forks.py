"""Makes `fork` wait while another thread is loading any part of ebbtide.

The child would inherit that part locked by a thread that it does not have, and hang on first
use. A `Pool` gets there on its own: one thread imports ebbtide to unpickle a worker's ref while
another forks the next worker.
"""

import os
import sys
import threading

_PACKAGE = __name__.partition(".")[0]

# The extension holds this while it fills a cache.
loading = threading.RLock()
# Tells a forked child from its parent, with no system call.
lineage = 0


def _wait_for_loading() -> None:
    try:
        if _PACKAGE in sys.modules:
            # Takes the package's import lock, which is free once it has been loaded.
            __import__(_PACKAGE)
    finally:
        loading.acquire()


def _enter_child() -> None:
    global lineage
    lineage += 1
    loading.release()


os.register_at_fork(
    before=_wait_for_loading, after_in_parent=loading.release, after_in_child=_enter_child
)
