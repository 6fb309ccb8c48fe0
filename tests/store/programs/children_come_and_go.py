"""Forks more children than a store has records, while its keeper is stopped."""

import ebbtide
import os
import signal
import time

# Started early, since a fork waits only a second for the keeper.
until_told, tell = os.pipe()
if os.fork() == 0:
    os.close(tell)
    keeper = int(os.read(until_told, 20))
    time.sleep(0.1)
    os._exit(os.kill(keeper, signal.SIGCONT) or 0)
store = ebbtide.connect()
keeper = store.stats()["keeper_pid"]
# However fast this machine forks, the keeper has not looked when the records run out.
os.kill(keeper, signal.SIGSTOP)
for number in range(1300):
    if number == 1022:
        os.write(tell, b"%d" % keeper)
    if (child := os.fork()) == 0:
        try:
            if number >= 1022:
                store.put(b"new")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, number
