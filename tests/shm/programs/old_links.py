"""Makes one file after another, and follows the links of the earlier ones as a Go program would."""

import contextlib
import ctypes
import os

libc, target = ctypes.CDLL("libc.so.6"), ctypes.create_string_buffer(4096)
links = []
for number in range(200):
    with open("/dev/shm/a", "x") as file:
        file.write(str(number))
    length = libc.readlink(b"/dev/shm/a", target, len(target))
    links.append(target.raw[:length])
    opened = []
    for index, link in enumerate(links):
        with contextlib.suppress(OSError), open(link) as file:
            assert file.read() == str(index)
            opened.append(index)
    assert number in opened
    os.unlink("/dev/shm/a")
print("right")
