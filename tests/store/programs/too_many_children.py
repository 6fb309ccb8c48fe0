"""Prints how many of 1,030 children could put, and how many were refused."""

import ebbtide
import os
import pickle

store = ebbtide.connect()
view = store.get(store.put([pickle.PickleBuffer(b"inherited")]))[0]
until_released, release = os.pipe()
for _ in range(1030):
    if os.fork() == 0:
        os.close(release)
        os.read(until_released, 1)
        try:
            store.put(b"new")
        except ebbtide.StoreFull as error:
            os._exit(1 if bytes(view) == b"inherited" and "1023" in str(error) else 2)
        os._exit(0 if bytes(view) == b"inherited" else 2)
del view
store.trim()
os.close(release)
statuses = [os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(1030)]
print(statuses.count(0), statuses.count(1))
