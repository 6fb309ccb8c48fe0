"""Usage: refs_from_a_pool.py METHOD FIRST_TO_IMPORT"""

import multiprocessing
import sys

if sys.argv[2] == "parent":
    import ebbtide


def work(number):
    import ebbtide

    ebbtide.put(number, name=str(number))
    return ebbtide.put([number])


if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        refs = pool.map(work, range(3), 1)
    pool.join()
    import ebbtide

    print(*map(ebbtide.get, refs), *ebbtide.connect().names())
