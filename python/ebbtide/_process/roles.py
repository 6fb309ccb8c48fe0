"""Whether a framework started this process to do its work."""

import multiprocessing

_FRAMEWORKS = (
    "concurrent.futures.",
    "grain.",
    "joblib.",
    "multiprocessing.pool",
    "torch.utils.data.",
    "torchdata.",
)


def is_worker() -> bool:
    """False for a trainer that was itself spawned, as by `torch.multiprocessing.spawn`."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    return str(getattr(target, "__module__", "")).startswith(_FRAMEWORKS)
