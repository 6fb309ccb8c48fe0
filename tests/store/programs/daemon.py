"""Becomes a daemon, whose child is the first to use the store."""

import ebbtide
import os
import sys
import time

first = os.getpid()
if os.fork():
    sys.exit()
while os.getppid() == first:
    time.sleep(0.01)
if not os.fork():
    ebbtide.put("kept", name="note")
    os._exit(0)
os.wait()
time.sleep(1.5)
print(ebbtide.get("note"))
