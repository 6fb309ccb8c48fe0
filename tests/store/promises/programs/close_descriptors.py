"""Usage: close_descriptors.py FILE COUNT. Closes all, and opens FILE that many times."""

import ebbtide
import os
import sys
import time
from patterns import churn, is_pattern, pattern

store = ebbtide.connect(limit="256MiB")
queue = ebbtide.Queue(store=store)
queue.put(pattern(2, 1 << 20))
view, message = store.get(store.put(pattern(1, 1 << 20))), queue.get()
os.closerange(3, 1024)
own = [os.open(sys.argv[1], os.O_RDWR | os.O_CREAT) for _ in range(int(sys.argv[2]))]
time.sleep(0.6)
if os.fork() == 0:
    message[:] = 0
    churn(store, 1 << 20)
    os._exit(not is_pattern(view, 1))
assert os.wait()[1] == 0
churn(store, 1 << 20)
assert is_pattern(view, 1) and is_pattern(message, 2)
del store, queue, view, message
assert all(os.fstat(fd).st_size == 0 for fd in own)
