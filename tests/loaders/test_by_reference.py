"""What a dataset holds reaches its workers without a copy."""

import json
import pickle
import sys

import numpy as np
import pytest

from support import EBBTIDE, MIB, ROOT, boxed, need_modules, python, run, script

HOLDINGS = """
    import json, multiprocessing, sys, zlib
    import ebbtide, numpy as np, support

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
    """


def compare(directory, main, *arguments, prefix=()):
    command = [*prefix, sys.executable, script(directory, HOLDINGS + main), *arguments]
    ours, *workers = json.loads(run(command, env={"PYTHONPATH": str(ROOT / "tests")}).stdout)
    # A private edit is not in the store, so it has to travel.
    ours["edited"][2] = False
    return ours, workers


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_views_and_lists_reach_a_new_process(tmp_path, method):
    main = """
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
    """
    ours, workers = compare(tmp_path, main, method)
    assert workers == [ours] and ours["slice"][1:] == [False, True]


def test_they_and_tensors_reach_grains_workers(tmp_path):
    need_modules("grain", "torch")
    main = """
    class Source:
        def __init__(self, held):
            self.held = held
        def __len__(self):
            return 2
        def __getitem__(self, _):
            self.held["ref"] = ebbtide.get(self.held["ref"])
            return json.dumps(look(self.held))

    if __name__ == "__main__":
        import absl.flags, grain, torch
        absl.flags.FLAGS.mark_as_parsed()
        held = holdings(ebbtide.connect())
        held["stored tensor"] = ebbtide.get(ebbtide.put(torch.arange(1 << 20)))[5:]
        held["tensor"] = torch.arange(1 << 20).reshape(1024, -1).T
        source = Source(held | {"ref": ebbtide.put(np.ones(3))})
        samples = grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(0, 0))
        iterator = iter(samples.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))
        before = ebbtide.connect().stats()["live_bytes"]
        seen = [json.loads(next(iterator)) for _ in range(2)]
        assert ebbtide.connect().stats()["live_bytes"] - before < 9 << 20
        print(json.dumps([look(held | {"ref": ebbtide.get(source.held["ref"])}), *seen]))
    """
    ours, workers = compare(tmp_path, main, prefix=[*boxed("64m"), EBBTIDE, "run"])
    ours["tensor"][2] = True
    for seen in [ours, *workers]:
        seen["list"].pop()
    assert workers == [ours] * 2


def test_threads_that_pickle_a_tensor_for_grain_at_once_make_one_copy():
    need_modules("cloudpickle", "torch")
    source = """
        import threading, types, cloudpickle, ebbtide, torch
        from concurrent.futures import ThreadPoolExecutor
        from ebbtide.adapters import _grain_pickler

        _grain_pickler.patch(grain := types.SimpleNamespace(cloudpickle=cloudpickle))
        store, tensor, start = ebbtide.connect(), torch.zeros(8 << 20), threading.Barrier(4)

        def pickle_it(_):
            start.wait()
            return grain.cloudpickle.dumps(tensor)

        with ThreadPoolExecutor(4) as threads:
            pickles = list(threads.map(pickle_it, range(4)))
        print(store.stats()["live_bytes"] // tensor.nbytes)
        """
    assert python(source).stdout == "1\n"


def test_a_stored_tensor_reaches_a_spawned_process(tmp_path):
    need_modules("torch")
    source = """
        import ebbtide, multiprocessing, support, torch

        def work(tensor):
            print(support.is_in_store(tensor.data_ptr()), tensor.add_(1).sum().item(), flush=True)

        if __name__ == "__main__":
            tensor = ebbtide.get(ebbtide.put(torch.zeros(1 << 20)))[24:]
            worker = multiprocessing.get_context("spawn").Process(target=work, args=(tensor,))
            worker.start()
            worker.join()
            print(tensor.sum().item())
        """
    result = run(
        [sys.executable, script(tmp_path, source)], env={"PYTHONPATH": str(ROOT / "tests")}
    )
    assert result.stdout == f"True {2.0**20 - 24}\n0.0\n"


def test_a_views_plain_pickle_has_its_bytes(store):
    saved = pickle.dumps(store.get(store.put(np.arange(MIB))))
    assert store.stats()["objects"] == 0 and np.array_equal(pickle.loads(saved), np.arange(MIB))
