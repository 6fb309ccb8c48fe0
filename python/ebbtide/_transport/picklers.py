"""multiprocessing's pickler, which programs change or replace in order to send lambdas."""

import _pickle
from multiprocessing import reduction
from typing import Any

# Not `reduction.ForkingPickler`, which the program may have replaced already.
ForkingPickler: Any = reduction.AbstractReducer.ForkingPickler

_HOME = vars(reduction)
_HOOKS = frozenset({"dump", "persistent_id", "reducer_override"})


def is_stock(pickler: Any) -> bool:
    """Whether a plain pickler with the same reducers can take its place."""
    return (
        pickler is ForkingPickler
        and pickler.__base__ is _pickle.Pickler
        and pickler.loads is _pickle.loads
        and getattr(pickler.dumps, "__globals__", None) is _HOME
        and getattr(pickler.__init__, "__globals__", None) is _HOME
        and _HOOKS.isdisjoint(vars(pickler))
    )
