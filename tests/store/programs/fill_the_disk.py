"""Usage: fill_the_disk.py SPILL_DIR. Prints the refusal, and carries on."""

import ebbtide
import numpy as np
import sys
import time

store, refs = ebbtide.connect(limit="16MiB", spill_dir=sys.argv[1]), []
while True:
    began = time.monotonic()
    try:
        refs.append(store.put(np.full(1 << 20, len(refs), np.uint8), timeout=0.1))
    except ebbtide.StoreFull as error:
        if "still writing" not in str(error):
            print(error)
            break
assert time.monotonic() - began < 5
assert all((store.get(ref) == number).all() for number, ref in enumerate(refs))
del refs[-20:]
refs += [store.put(bytes(1 << 20)) for _ in range(18)]
