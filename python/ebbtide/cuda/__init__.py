"""Store memory that a GPU reads in place, for `run --pin` and `get(pinned=True)`. Not public."""
