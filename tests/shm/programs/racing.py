"""Readers never miss a name that is being replaced, and never get another file's bytes."""

import multiprocessing
import os

ROUNDS = 600


def replace(name):
    for _ in range(ROUNDS):
        with open(f"/dev/shm/{name}.new", "x") as file:
            file.write(name)
        os.rename(f"/dev/shm/{name}.new", f"/dev/shm/{name}")


def read(name):
    for round_ in range(2 * ROUNDS):
        file = os.open(f"/dev/shm/{name}", os.O_NOFOLLOW if round_ % 2 else 0)
        assert os.read(file, 9) == name.encode()
        assert os.lstat(f"/dev/shm/{name}").st_size == os.stat(f"/dev/shm/{name}").st_size == 3
        os.close(file)


def append(_):
    for round_ in range(ROUNDS // 4):
        with open(f"/dev/shm/shared{round_}", "a") as file:
            file.write("x")


def call(work, name):
    work(name)


for name in ["one", "two"]:
    with open(f"/dev/shm/{name}", "x") as file:
        file.write(name)
with multiprocessing.get_context("fork").Pool(4) as pool:
    pool.starmap(call, [(work, name) for work in (replace, read) for name in ("one", "two")], 1)
    pool.map(append, range(4), 1)
assert {os.stat(f"/dev/shm/shared{round_}").st_size for round_ in range(ROUNDS // 4)} == {4}
assert len(os.listdir("/dev/shm")) == 2 + ROUNDS // 4
print("right")
