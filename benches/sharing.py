"""Reading a shared list."""

import random

import pyarrow

import ebbtide
from harness import heading, row, seconds_per_call, time_text


def shared_list() -> None:
    heading("Reading a random one of 2 million paths", "Times faster")
    paths = [f"/data/train/class_{n % 1000:04}/image_{n:09}.jpeg" for n in range(2_000_000)]
    shared, arrow = ebbtide.SharedList(paths), pyarrow.array(paths)
    chosen = random.choices(range(len(paths)), k=100_000)
    times = seconds_per_call(
        lambda: [shared[index] for index in chosen],
        lambda: [arrow[index].as_py() for index in chosen],
    )
    ours, theirs = (seconds / len(chosen) for seconds in times)
    row("`SharedList`", time_text(ours), f"pyarrow {time_text(theirs)}", theirs / ours, ">= 1")
