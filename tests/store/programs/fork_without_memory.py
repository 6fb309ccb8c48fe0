"""Forks under a limit at which the kernel refuses both a private mapping and a copy.

The chunks that were just freed serve the small allocations.
"""

import ebbtide
import os
import resource

draft = ebbtide.connect().create(64 << 20, "uint8")
draft.array[:] = 1
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
usual = resource.getrlimit(resource.RLIMIT_DATA)
chunks = [bytearray(50_000) for _ in range(20)]
del chunks[::2]
resource.setrlimit(resource.RLIMIT_DATA, (4096, usual[1]))
pid = os.fork()
resource.setrlimit(resource.RLIMIT_DATA, usual)
if pid == 0:
    draft.array[:] = 2
    os._exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), draft.array.max())
