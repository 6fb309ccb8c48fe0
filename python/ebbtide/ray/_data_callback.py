"""Travels in a dataset's context. It has a module of its own, since Ray Data is slow to import."""

from ray.data._internal.execution.execution_callback import ExecutionCallback

from ebbtide.ray._data import hook


class CarryBlocks(ExecutionCallback):  # type: ignore[misc]
    """Built for each execution, in whichever process runs it: a tenant's, or a split's actor."""

    def __init__(self) -> None:
        hook()
