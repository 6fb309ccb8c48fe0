from pathlib import Path

from support import EBBTIDE, python

POLLS = Path(__file__).with_name("programs") / "polls.py"


def test_a_pipe_is_polled_as_on_stock():
    stock = python(POLLS).stdout
    assert stock.count("True") == 5
    assert python(POLLS, prefix=[EBBTIDE, "run", "--"]).stdout == stock
