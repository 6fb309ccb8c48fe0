"""Usage: origins.py EBBTIDE. Makes objects in several ways, and prints `top --json`."""

import concurrent.futures
import ebbtide
import numpy
import subprocess
import sys


def load(size):
    return ebbtide.put(numpy.zeros(size, "u1"))


ebbtide.put(bytes(1 << 20))
recycled = load(1 << 20)
draft = ebbtide.connect().create(2 << 20, "u1")
with concurrent.futures.ProcessPoolExecutor(1) as pool:
    outlived = pool.submit(load, 3 << 20).result()
ebbtide.connect().put([bytes(4 << 20)], name="named")
subprocess.run([sys.argv[1], "top", "--json"])
