"""The pickle with which `spawn` and `forkserver` start a process: views go by reference."""

from multiprocessing import reduction
from typing import IO, Any

from ebbtide._codec import table, views
from ebbtide._transport.picklers import ForkingPickler


def dump(obj: object, file: IO[bytes], protocol: int | None = None) -> None:
    kind: Any = reduction.ForkingPickler
    # A pickler of the program's own is left as it is.
    if isinstance(kind, type) and issubclass(kind, ForkingPickler):
        pickler = table.with_table(kind)(file, protocol)
        pickler.packer = views.ByReference()
    else:
        pickler = kind(file, protocol)
    pickler.dump(obj)


def patch_process_start() -> None:
    """Only the store's own views are treated differently, so this waits for no `install()`."""
    if reduction.dump.__module__ == reduction.__name__:
        reduction.dump = dump  # type: ignore[assignment]
