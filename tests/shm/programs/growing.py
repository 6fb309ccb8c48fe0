"""In a cgroup of 512 MiB, every way to make a larger file ends in ENOSPC."""

import errno
import mmap
import os
import shutil
import subprocess
import threading

PATH, TOO_LARGE, CHUNK = "/dev/shm/large", 600 << 20, bytes(256 << 10)


def repeat(step):
    for _ in range(TOO_LARGE // len(CHUNK)):
        step()


def is_refused(grow, path=PATH):
    with open(path, "wb", buffering=0) as file:
        try:
            grow(file.fileno())
        except OSError as error:
            assert error.errno == errno.ENOSPC, error
            return True
    return False


room = shutil.disk_usage("/dev/shm")
assert room.total == 512 << 20 and 350 << 20 < room.free < room.total, room
holes = os.memfd_create("holes")
os.ftruncate(holes, TOO_LARGE)
for grow in [
    lambda file: os.ftruncate(file, TOO_LARGE),
    lambda file: os.truncate(PATH, TOO_LARGE),
    lambda file: os.posix_fallocate(file, 0, TOO_LARGE),
    lambda file: repeat(lambda: os.write(file, CHUNK)),
    lambda file: repeat(lambda: os.writev(file, [CHUNK])),
    lambda file: [os.sendfile(file, holes, 0, TOO_LARGE) for _ in range(2)],
]:
    assert is_refused(grow)
    os.unlink(PATH)
    # The memory is back at once.
    assert not is_refused(lambda file: os.ftruncate(file, 350 << 20))

head = subprocess.run(f"head -c {TOO_LARGE} /dev/zero >{PATH}", shell=True, capture_output=True)
assert head.returncode == 1 and b"No space left" in head.stderr, head
# What is already backed can still be written.
with open(PATH, "r+b") as file:
    file.write(CHUNK * 8)
os.unlink(PATH)

# Nor do many small files slip through, each from a process of its own.
with open(PATH, "wb") as file:
    os.posix_fallocate(file.fileno(), 0, shutil.disk_usage("/dev/shm").free - (8 << 20))
small = f"for n in $(seq 99); do head -c 900K /dev/zero >{PATH}.$n || exit; done"
assert b"No space left" in subprocess.run(small, shell=True, capture_output=True).stderr
subprocess.run(f"rm {PATH}*", shell=True, check=True)

# Sparse files must fit together, since nothing can refuse the mappings that fill them.
halves = [f"{PATH}.{index}" for index in range(2)]
assert not is_refused(lambda file: os.ftruncate(file, 250 << 20), halves[0])
assert is_refused(lambda file: os.ftruncate(file, 250 << 20), halves[1])
# Holes stand in the way of no real data, and of nothing once they are filled or cut off.
assert not is_refused(lambda file: os.posix_fallocate(file, 0, 250 << 20), halves[1])
os.truncate(halves[1], 0)
with open(halves[0], "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    for _ in range(len(memory) // len(CHUNK)):
        memory.write(CHUNK)
assert not is_refused(lambda file: os.ftruncate(file, 100 << 20), halves[1])
os.unlink(halves[0])
os.truncate(halves[1], 0)
assert not is_refused(lambda file: os.ftruncate(file, 350 << 20), halves[0])
for half in halves:
    os.unlink(half)

# Each would fit alone, and two of them do together.
refusals = []


def allocate(name):
    refusals.append(is_refused(lambda file: os.posix_fallocate(file, 0, 170 << 20), name))


threads = [threading.Thread(target=allocate, args=[f"{PATH}{index}"]) for index in range(4)]
for act in (threading.Thread.start, threading.Thread.join):
    for thread in threads:
        act(thread)
assert sorted(refusals) == [False, False, True, True], refusals
for index in range(4):
    os.unlink(f"{PATH}{index}")
print("right")
