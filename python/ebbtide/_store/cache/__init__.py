"""`ebbtide.cached`.

`wrappers` has what the user calls or indexes, over `memo`, which gets one value from the cache or
from its source. That uses `keys`, `entries` and `sameness`, and reaches the store through `link`.
"""
