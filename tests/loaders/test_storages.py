"""torch's storages, which can move, and a trainer's own heap."""

from pathlib import Path

from support import EBBTIDE, need_modules, python

PROGRAMS = Path(__file__).with_name("programs")
RUN = [EBBTIDE, "run", "--"]


def test_a_storage_may_move_during_a_put_but_not_once_it_is_shared():
    need_modules("torch")
    assert python(PROGRAMS / "storage_moves.py", prefix=RUN).stdout == "True 400\n"


def test_a_spawned_trainers_threads_get_their_own_arenas():
    need_modules("grain")
    assert int(python(PROGRAMS / "spawned_trainer.py", prefix=RUN).stdout) >= 8
