"""torch: its loaders, their collation and pinning, and its shared memory."""
