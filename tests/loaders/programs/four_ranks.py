"""Usage: torchrun four_ranks.py IS_KILLED. Ranks share one array, whose maker may die."""

import os
import signal
import sys
import ebbtide
import load_once
import support

# torchrun ends all ranks when one dies, and this is about what they can do until then.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
is_killed = sys.argv[1] == "True"
store, make = ebbtide.connect(), load_once.make_embeddings


def meet(place):
    store.put(None, name=f"{place} {load_once.RANK}")
    wanted = 4 - (is_killed and place != "start")
    assert support.eventually(lambda: sum(n.startswith(place) for n in store.names()) == wanted, 60)


def make_or_die():
    made = make()
    if is_killed and "died" not in store:
        store.put(None, name="died")
        half_stored = store.create(made.shape, made.dtype)
        half_stored.array[: len(made) // 2] = 7
        os.kill(os.getpid(), signal.SIGKILL)
    return made


load_once.make_embeddings = make_or_die
meet("start")
embeddings = load_once.main()
meet("read")
memory = support.memory_bytes()
print(f"pss {memory['Pss_Shmem'] + memory['Pss_Anon']} {embeddings.max()}\n", end="")
meet("measured")
