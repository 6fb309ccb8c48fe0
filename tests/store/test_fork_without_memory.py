"""A child that cannot be parted from its parent's writable memory never gets to write it."""

import signal

from support import python

# Under this limit the kernel refuses both a private mapping and a copy. The chunks that were just
# freed serve the small allocations.
PROGRAM = """
    import ebbtide, os, resource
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
"""


def test_it_ends_and_says_why():
    result = python(PROGRAM, env={"OPENBLAS_NUM_THREADS": "1"})
    assert result.stdout == f"{-signal.SIGABRT} 1\n"
    assert "this forked process ends" in result.stderr
