"""The interface in one page."""

import multiprocessing

import numpy as np

import ebbtide


def square(ref: ebbtide.Ref) -> ebbtide.Ref:
    array = ebbtide.get(ref)  # A read-only view: nothing is copied.
    return ebbtide.put(array * array)


def produce(queue: ebbtide.Queue) -> None:
    for step in range(3):
        queue.put({"step": step, "batch": np.full((256, 256), step, np.float32)})


def main() -> None:
    store = ebbtide.connect()

    # Refs travel between processes, and keep their objects alive on the way.
    with multiprocessing.Pool(2) as pool:
        squares = pool.apply(square, (store.put(np.arange(5)),))
    print("squares:", store.get(squares))

    # A draft is built in place, with no copy at all.
    draft = store.create((1024, 1024), "float32")
    draft.array[...] = 0.5
    draft.seal(name="weights", ttl=60)
    print("weights:", store.get("weights").mean(), "names:", store.names())
    store.delete("weights")

    # What a queue delivers is the receiver's own, and writable.
    queue = ebbtide.Queue(maxsize=2)
    producer = multiprocessing.Process(target=produce, args=(queue,))
    producer.start()
    for _ in range(3):
        item = queue.get()
        item["batch"] += 1
        print("step", item["step"], "mean", item["batch"].mean())
    producer.join()

    # Dropping the last ref or view is all that freeing takes.
    del squares, item
    print("objects left:", store.stats()["objects"])


if __name__ == "__main__":
    main()
