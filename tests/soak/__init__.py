"""Real processes that are killed, stopped and forked at random. See docs/testing.md.

They put and read objects of 8 bytes to 3 MiB by ref, name, pickle, queue, draft and the NumPy
allocator, nest them, and write their writable views. Each object is a slice of a table of noise, so
any reader can check it. The supervisor also trims, damages the spill file, and tightens a memory
cgroup around two of them. These are the faults:

- Wrong bytes: a value differs from what was put, a held view changes, or a message arrives twice or
  out of order.
- Lost object: a held ref raises `ObjectGone`, but for damage to the disk, or more messages are
  missing than calls were killed.
- Hang: while some processes stay stopped, another makes no progress for 60 s.
- Leak: every 500 kills the survivors let go of everything. The kernel must get its memory and disk
  back unasked, the books must match it, and descriptors and mappings must be as before.
- Limit ignored: the store never spills, or the cgroup at its tightest never makes it refuse.
- Crash: a process dies by any other hand, or gets an error that it should not.
"""
