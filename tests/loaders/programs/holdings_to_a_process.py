"""Usage: holdings_to_a_process.py METHOD"""

import json
import multiprocessing
import sys

import ebbtide
from holdings import holdings, look


def work(held, pipe):
    pipe.send(look(held))
    held["writable"][:] = 0


if __name__ == "__main__":
    held = holdings(ebbtide.connect(limit="512MiB"))
    mine, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context(sys.argv[1])
    worker = context.Process(target=work, args=(held, theirs))
    worker.start()
    theirs.close()
    seen = mine.recv()
    worker.join()
    print(json.dumps([look(held), seen]))
