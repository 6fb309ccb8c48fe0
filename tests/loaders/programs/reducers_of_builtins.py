"""Sends built-in functions and methods, with reducers of its own."""

import math
import multiprocessing
import threading
from multiprocessing.reduction import ForkingPickler

queue = multiprocessing.SimpleQueue()


def sent(function):
    queue.put(function)
    return queue.get()


ForkingPickler.register(type(threading.Lock()), lambda _: (threading.Lock, ()))
print(sent(math.sqrt)(4), sent(threading.Lock().locked)())
ForkingPickler.register(type(math.sqrt), lambda function: (str, (function.__name__,)))
print(sent(math.sqrt))
