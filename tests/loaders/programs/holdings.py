"""What a dataset may hold, and what a process sees of it."""

import zlib
import ebbtide
import numpy as np
import support


def holdings(store):
    rows = np.arange(1 << 22, dtype="f4").reshape(-1, 1024)
    view, edited = store.get(store.put(rows)), store.get(store.put(rows), writable=True)
    edited[0] = -1
    return {
        "view": view,
        "slice": view[::-2, 5:].T,
        "nested": store.get(store.put({"x": rows.astype(">i4")}))["x"],
        "writable": store.get(store.put(rows), writable=True),
        "edited": edited,
        "heap": rows,
        "list": ebbtide.SharedList([bytes(1 << 24)], store=store),
    }


def look(held):
    seen = {}
    for name, value in held.items():
        if name == "list":
            seen[name] = [len(value[0]), ebbtide.connect().stats()["objects"]]
            continue
        array = np.asarray(value)
        is_shared = support.is_in_store(array.ctypes.data)
        seen[name] = [zlib.crc32(array.tobytes()), array.flags.writeable, is_shared]
    return seen
