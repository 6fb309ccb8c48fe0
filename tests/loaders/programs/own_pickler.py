"""Usage: own_pickler.py CHANGE WHEN. Changes multiprocessing's pickler to send a lambda."""

import multiprocessing
import sys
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
