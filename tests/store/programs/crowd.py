"""Usage: crowd.py PROCESSES DESCRIPTORS. All use one store at once."""

import ebbtide
import os
import resource
import sys

count, descriptors = map(int, sys.argv[1:])
if descriptors:
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
store, replies = ebbtide.connect(), ebbtide.Queue()
shared = store.put(b"shared")
until_released, release = os.pipe()
for number in range(count):
    if os.fork() == 0:
        os.close(release)
        try:
            own = store.put(store.get(shared) + b"%d" % number, name=str(number))
            replies.put(own)
            os.read(until_released, 1)
            store.delete(str(number))
        except BaseException as error:
            os._exit(print(error, file=sys.stderr, flush=True) or 1)
        os._exit(0)
got = {store.get(replies.get(timeout=60)) for _ in range(count)}
assert got == {b"shared%d" % number for number in range(count)}
assert store.stats()["members"] == count + 1
os.close(release)
assert not any(os.wait()[1] for _ in range(count))
stats = store.stats()
assert (stats["members"], stats["objects"]) == (1, 1), stats
