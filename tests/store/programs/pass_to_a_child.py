"""Usage: pass_to_a_child.py METHOD"""

import ebbtide
import multiprocessing
import sys


def child(store, ref, requests, replies):
    replies.put(store.put(store.get(ref) + requests.get()))


if __name__ == "__main__":
    store = ebbtide.connect(limit="64MiB")
    requests, replies = ebbtide.Queue(store=store), ebbtide.Queue(1)
    requests.put(2)
    context = multiprocessing.get_context(sys.argv[1])
    process = context.Process(target=child, args=(store, store.put(40), requests, replies))
    process.start()
    del requests
    process.join()
    print(store.get(replies.get_nowait()), store.stats()["objects"])
