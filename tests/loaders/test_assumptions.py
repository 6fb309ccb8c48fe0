"""P7 where a program, or a framework, does what the adapters might assume that none does."""

import sys

import pytest

from support import EBBTIDE, need_modules, python, run, script

RUN = [EBBTIDE, "run", "--"]

PICKLERS = """
    import multiprocessing, sys
    from multiprocessing import reduction

    import cloudpickle

    change, when = sys.argv[1:]

    class Replacement(cloudpickle.Pickler):
        dumps, loads = staticmethod(cloudpickle.dumps), cloudpickle.loads

    def reduce_lambda(self, value):
        if getattr(value, "__name__", None) != "<lambda>":
            return NotImplemented
        return cloudpickle.loads, (cloudpickle.dumps(value),)

    def change_pickler():
        if change == "dumps":
            reduction.ForkingPickler.dumps = staticmethod(cloudpickle.dumps)
        elif change == "reducer_override":
            reduction.ForkingPickler.reducer_override = reduce_lambda
        else:
            reduction.ForkingPickler = Replacement
            for name in {"multiprocessing.queues", "multiprocessing.connection"} & {*sys.modules}:
                sys.modules[name]._ForkingPickler = Replacement

    def add_one(function):
        return lambda: function() + 1

    if when == "first":
        change_pickler()
    if __name__ == "__main__":
        with multiprocessing.get_context("fork").Pool(1, change_pickler) as pool:
            change_pickler()
            print(pool.apply(add_one, (lambda: 41,))())
    """


@pytest.mark.parametrize("change", ["dumps", "reducer_override", "class"])
@pytest.mark.parametrize("when", ["first", "once the pool is open"])
def test_a_programs_own_pickler_stays_in_charge(tmp_path, change, when):
    need_modules("cloudpickle")
    result = run([*RUN, sys.executable, script(tmp_path, PICKLERS), change, when])
    assert result.stdout == "42\n"
    assert result.stderr.count("pickler was changed") == (when == "first")


def test_built_in_functions_and_methods_keep_their_reducers():
    source = """
        import math, multiprocessing, threading
        from multiprocessing.reduction import ForkingPickler

        queue = multiprocessing.SimpleQueue()

        def sent(function):
            queue.put(function)
            return queue.get()

        ForkingPickler.register(type(threading.Lock()), lambda _: (threading.Lock, ()))
        print(sent(math.sqrt)(4), sent(threading.Lock().locked)())
        ForkingPickler.register(type(math.sqrt), lambda function: (str, (function.__name__,)))
        print(sent(math.sqrt))
        """
    assert python(source, prefix=RUN).stdout == python(source).stdout == "2.0 False\nsqrt\n"


def test_a_process_can_be_spawned_by_a_pickler_that_has_no_table():
    source = """
        import multiprocessing, pickle, ebbtide, numpy

        multiprocessing.reduction.ForkingPickler = pickle.Pickler
        multiprocessing.get_context("spawn").Process(target=print, args=[42]).start()
        """
    assert python(source).stdout == "42\n"


LAYOUTS = """
    import itertools, multiprocessing, pickle, warnings
    import joblib, numpy as np

    def arrays():
        for dtype, side, axes in itertools.product(
            ["f4", ">i4", "M8[s]", "U2"], [2, 30], itertools.permutations(range(3))
        ):
            whole = np.arange(side * 20 * 30).reshape(side, 20, 30).astype(dtype).transpose(axes)
            locked = whole.view()
            locked.flags.writeable = False
            yield from (whole, locked, whole[::-1], whole[:, ::2], whole[:, None])
        for rows in (1, 2):
            yield np.broadcast_arrays(np.arange(3000.0), np.ones((rows, 3000)))[0]

    def describe(array):
        strides = [step for step, side in zip(array.strides, array.shape) if side > 1]
        return array.dtype, array.shape, strides, array.flags.writeable, array.tobytes()

    def echo(values):
        return values

    warnings.simplefilter("error", FutureWarning)
    sent = list(arrays())
    for protocol in (4, 5):
        pickle.DEFAULT_PROTOCOL = protocol  # 5 is the default from Python 3.14.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            received = pool.apply(echo, [sent])
        expected = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(sent, protocol)), protocol))
        assert [*map(describe, received)] == [*map(describe, expected)]
    [received] = joblib.Parallel(2)([joblib.delayed(echo)(sent)])
    assert [*map(describe, received)] == [*map(describe, expected)]

    [image] = joblib.Parallel(2)([joblib.delayed(echo)(np.ones((99, 99, 3)).transpose(2, 0, 1))])
    while isinstance(image, np.ndarray):
        image = image.base
    print(type(image).__module__)
    """


def test_arrays_arrive_as_each_pickle_protocol_leaves_them():
    need_modules("joblib")
    assert python(LAYOUTS, prefix=RUN).stdout == "ebbtide._native\n"


def test_an_interpreter_that_cannot_load_the_extension_runs_as_usual():
    source = """
        import sys
        sys.modules["ebbtide._native"] = None  # As in a subinterpreter.
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(abs, [-42]))
        """
    assert python(source, prefix=RUN).stdout == "42\n"


def test_a_loader_keeps_a_programs_reducer_and_a_batch_that_is_sent_again():
    need_modules("torch")
    source = """
        from multiprocessing.reduction import ForkingPickler
        import torch
        from torch.utils.data import DataLoader, IterableDataset, default_collate

        class Echoing(IterableDataset):
            def __iter__(self):
                first = default_collate([torch.full([1 << 15], 7.0)] * 2)
                for number in range(4):
                    yield first
                    yield default_collate([torch.full([1 << 15], float(number))] * 2)

        def load():
            return DataLoader(Echoing(), None, num_workers=1, multiprocessing_context="fork")

        print(*(int(batch.mean()) for batch in load()))
        ForkingPickler.register(torch.Tensor, lambda tensor: (int, (tensor.max().item(),)))
        print(*load())
        """
    assert python(source, prefix=RUN).stdout == "7 0 7 1 7 2 7 3\n" * 2


def test_grains_older_batching_still_gets_the_shared_arrays_that_it_names():
    need_modules("grain")
    source = """
        import multiprocessing, grain.python, numpy as np
        from grain._src.python.ipc import shared_memory_array

        queue = multiprocessing.Queue()
        operation = grain.python.BatchOperation(2)
        operation._enable_shared_memory()
        print(shared_memory_array.open_from_shm(operation.batch_fn([np.ones(3)] * 2)).sum())
        """
    assert python(source, prefix=RUN).stdout == "6.0\n"
