"""Prints the list's length, and the most that the heap grew while it was built."""

import ebbtide
import support

ebbtide.SharedList(["warm", 1])
before = most = support.memory_bytes()["Pss_Anon"]


def items():
    global most
    for number in range(100_000):
        if number % 2000 == 0:
            most = max(most, support.memory_bytes()["Pss_Anon"])
        yield "x" * 1000


print(len(ebbtide.SharedList(items())), most - before)
