"""multiprocessing, concurrent.futures and joblib, with no word of ebbtide."""

import concurrent.futures
import functools
import multiprocessing
import os
import pickle
import threading

import generate
import joblib
import numpy as np
from observe import SCENARIOS, describe, is_in_store, main, scenario

BIG = (300, 300)


def make(seed):
    return generate.batch(seed, [generate.array])


def echo(value):
    return describe(value), value


def fill(queue, seeds):
    for seed in seeds:
        queue.put(make(seed))


def through_queue(method, kind):
    context = multiprocessing.get_context(method)
    queue = getattr(context, kind)()
    child = context.Process(target=fill, args=(queue, range(40)))
    child.start()
    received = [describe(queue.get()) for _ in range(40)]
    child.join()
    return received


def through_pool(method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        return [(seen, describe(back)) for seen, back in pool.imap(echo, map(make, range(40)))]


def through_executor(method):
    context = multiprocessing.get_context(method)
    with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
        return [(seen, describe(back)) for seen, back in pool.map(echo, map(make, range(40)))]


# Not `get_all_start_methods()`: on newer Pythons it lists loky's, whose workers lack `__main__`.
for method in ("fork", "spawn", "forkserver"):
    SCENARIOS[f"pool_{method}"] = functools.partial(through_pool, method)
    SCENARIOS[f"executor_{method}"] = functools.partial(through_executor, method)
    for kind in ("Queue", "SimpleQueue", "JoinableQueue"):
        SCENARIOS[f"{kind}_{method}"] = functools.partial(through_queue, method, kind)


@scenario
def sender_exits_before_the_receiver_reads():
    queue = multiprocessing.Queue()
    child = multiprocessing.Process(target=queue.put, args=(np.arange(1000.0),))
    child.start()
    child.join()
    return describe(queue.get())


@scenario
def workers_are_replaced_and_a_closed_pool_ends():
    pool = multiprocessing.Pool(2, maxtasksperchild=1)
    results = pool.map_async(np.ones, [BIG] * 12, 1)
    pool.close()
    pool.join()
    return describe(results.get(0))


@scenario
def writes_after_a_fork_stay_private():
    with multiprocessing.Pool(1) as pool:
        array = pool.apply(np.ones, (BIG,))
    array[0] = 2
    to_child, to_parent = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        array[1] = 3
        os.read(to_child[0], 1)
        os.write(to_parent[1], pickle.dumps(array[:3, 0].tolist()))
        os._exit(0)
    array[2] = 4
    os.write(to_child[1], b"!")
    os.waitpid(pid, 0)
    return pickle.loads(os.read(to_parent[0], 1000)), array[:3, 0].tolist(), describe(array)


def unpicklable(_):
    return np.ones(BIG), threading.Lock()


@scenario
def pickling_errors_reach_the_caller():
    errors = []
    with multiprocessing.Pool(1) as pool, concurrent.futures.ProcessPoolExecutor(1) as executor:
        for call in (
            lambda: pool.apply(unpicklable, (0,)),
            lambda: pool.apply(len, (unpicklable(0),)),
            lambda: executor.submit(unpicklable, 0).result(),
            lambda: executor.submit(len, unpicklable(0)).result(),
        ):
            try:
                call()
            except Exception as error:
                errors.append(type(error).__name__)
        return errors, describe(pool.apply(np.ones, (BIG,)))


@scenario
def a_connection_gets_the_bytes_themselves():
    multiprocessing.Queue().put(None)
    ours, theirs = multiprocessing.Pipe()
    threading.Thread(target=theirs.send, args=(np.ones(BIG),)).start()
    wire = ours.recv_bytes()
    return len(wire), b"ebbtide" in wire


@scenario
def joblib_arguments_and_results():
    results = joblib.Parallel(2)(joblib.delayed(echo)(make(seed)) for seed in range(40))
    return [(seen, describe(back)) for seen, back in results]


def inspect_argument(array, row):
    return describe(array), array.mode, array[row : row + 50] * 2


@scenario
def joblib_large_arguments():
    array, rounds = np.arange(1e6).reshape(1000, 1000), []
    for _ in range(2):
        calls = (joblib.delayed(inspect_argument)(array, row) for row in range(6))
        rounds.append([(*seen, describe(back)) for *seen, back in joblib.Parallel(2)(calls)])
        array += 1
    return rounds


def write_row(array, row):
    array[row] = row + 1
    return is_in_store(array.ctypes.data)


@scenario
def joblib_writable_memmaps():
    array = np.zeros((1000, 1000))
    return joblib.Parallel(2, mmap_mode="c")(joblib.delayed(write_row)(array, n) for n in range(3))


if __name__ == "__main__":
    main()
