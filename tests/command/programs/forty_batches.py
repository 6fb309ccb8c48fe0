"""Usage: forty_batches.py keep|drop|die. Takes 40 MiB from a pool."""

import multiprocessing
import os
import sys
import numpy as np

with multiprocessing.get_context("fork").Pool(1) as pool:
    kept = []
    for _ in range(40):
        kept.append(pool.apply(np.ones, (1 << 20, np.uint8)))
        if sys.argv[1] != "keep":
            kept.clear()
if sys.argv[1] == "die":
    os._exit(3)
