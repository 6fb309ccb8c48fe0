"""Usage: two_million_paths.py FRAMEWORK. Prints each process's memory, early and late."""

import json
import os
import sys
import shared_paths
import support


def load(paths):
    return os.getpid(), shared_paths.load(paths)


if __name__ == "__main__":
    paths = shared_paths.list_paths(2_000_000)
    batches = shared_paths.LOADERS[sys.argv[1]](paths, load)
    workers, characters, looks = set(), 0, []
    for number, (worker, count) in enumerate(batches):
        workers.add(int(worker))
        characters += int(count)
        if number in (11, 980):
            looks.append([support.memory_bytes(pid) for pid in [os.getpid(), *workers]])
    print(json.dumps([characters, *looks]))
