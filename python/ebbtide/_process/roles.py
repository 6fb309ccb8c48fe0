"""Whether a framework started this process to do its work."""

import multiprocessing

_LOADERS = ("grain.", "torch.utils.data.", "torchdata.")
_POOLS = ("concurrent.futures.", "joblib.", "multiprocessing.pool")


def _is_started_by(packages: tuple[str, ...]) -> bool:
    target = getattr(multiprocessing.current_process(), "_target", None)
    return str(getattr(target, "__module__", "")).startswith(packages)


def is_worker() -> bool:
    """False for a trainer that was itself spawned, as by `torch.multiprocessing.spawn`."""
    return _is_started_by(_LOADERS + _POOLS)


def is_loaders_worker() -> bool:
    """False for a pool's too, whose task may be a whole training run."""
    return _is_started_by(_LOADERS)
