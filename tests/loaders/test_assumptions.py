"""P7 where a program, or a framework, does what the adapters might assume that none does."""

import sys
from pathlib import Path

import pytest

from support import EBBTIDE, ROOT, need_modules, python, run

PROGRAMS = Path(__file__).with_name("programs")
RUN = [EBBTIDE, "run", "--"]


@pytest.mark.parametrize("change", ["dumps", "reducer_override", "class"])
@pytest.mark.parametrize("when", ["first", "once the pool is open"])
def test_a_programs_own_pickler_stays_in_charge(change, when):
    need_modules("cloudpickle")
    result = run([*RUN, sys.executable, PROGRAMS / "own_pickler.py", change, when])
    assert result.stdout == "42\n"
    assert result.stderr.count("pickler was changed") == (when == "first")


def test_built_in_functions_and_methods_keep_their_reducers():
    program = PROGRAMS / "reducers_of_builtins.py"
    assert python(program, prefix=RUN).stdout == python(program).stdout == "2.0 False\nsqrt\n"


def test_a_process_can_be_spawned_by_a_pickler_that_has_no_table():
    source = """
        import multiprocessing, pickle, ebbtide, numpy

        multiprocessing.reduction.ForkingPickler = pickle.Pickler
        multiprocessing.get_context("spawn").Process(target=print, args=[42]).start()
        """
    assert python(source).stdout == "42\n"


def test_arrays_arrive_as_each_pickle_protocol_leaves_them():
    need_modules("joblib")
    assert python(PROGRAMS / "array_layouts.py", prefix=RUN).stdout == "ebbtide._native\n"


@pytest.mark.parametrize("way", ["generator", "generator_unordered"])
def test_joblibs_results_pile_up_no_faster_than_through_a_pipe(way):
    need_modules("joblib")
    program = ROOT / "tests/store/programs/slow_reader.py"
    assert 8 <= int(python(program, way, prefix=RUN).stdout) <= 256


def test_joblib_takes_no_more_tasks_ahead_for_being_quicker():
    need_modules("joblib")
    assert 4 <= int(python(PROGRAMS / "lazy_joblib_tasks.py", prefix=RUN).stdout) <= 400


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
    assert python(PROGRAMS / "echoing_loader.py", prefix=RUN).stdout == "7 0 7 1 7 2 7 3\n" * 2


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
