"""Prints what `Connection.poll` answers in each state of a pipe."""

import multiprocessing
import threading
import time
from multiprocessing import connection

multiprocessing.Queue()
reader, writer = multiprocessing.Pipe(False)
began = time.monotonic()
print([reader.poll(timeout) for timeout in (0, -1, 0.0501)], time.monotonic() - began >= 0.05)
threading.Timer(0.05, writer.send, ["late"]).start()
print(reader.poll(None), reader.poll(), reader.recv(), reader.poll())

stock_wait, connection.wait = connection.wait, lambda *_: ["the program's own"]
print(reader.poll())
connection.wait = stock_wait

writer.close()
print(reader.poll(60))
reader.close()
try:
    reader.poll()
except OSError as error:
    print(error)
