"""Usage: a_descendant_is_first.py METHOD DEPTH"""

import multiprocessing
import sys
import time


def descend(depth):
    if depth == 0:
        import ebbtide

        ebbtide.put("from below", name="name")
        return
    context = multiprocessing.get_context(sys.argv[1])
    process = context.Process(target=descend, args=[depth - 1])
    process.start()
    process.join()


if __name__ == "__main__":
    descend(int(sys.argv[2]))
    time.sleep(0.5)
    import ebbtide

    print(ebbtide.get("name"))
