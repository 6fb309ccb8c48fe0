"""Kills its keeper, connects again, and ends on a ref of the dead store."""

import ebbtide
import os

stale = ebbtide.put(1)
os.kill(ebbtide.connect().stats()["keeper_pid"], 9)
try:
    while True:
        ebbtide.put(1)
except ebbtide.StoreGone:
    ebbtide.connect()
print(ebbtide.get(ebbtide.put(2)))
ebbtide.get(stale)
