"""Unmodified loaders and pools, whose store is stopped, killed, restarted and kept away.

They run as one job, forked and spawned, with new workers for each epoch. The store is private or
served, and has room to spare or is too small. These are the faults:

- Wrong bytes: a batch or an argument is wrong or out of order, or changes while it is held.
- Hang: a pipeline fails to deliver more than it had in transit.
- No store: after an outage, a pipeline's batches never again lie in a store with the same limit.
- Leak: after the job, a server has objects or memory, or a process or a file is left.
"""
