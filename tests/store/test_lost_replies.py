"""A request takes effect once, also when the kernel has no memory to carry its reply."""

import pytest

from support import EBBTIDE, python, started, strace

# A delete that is repeated raises KeyError.
PROGRAM = """
    import ebbtide, sys
    store = ebbtide.connect(sys.argv[1])
    for number in range(4):
        store.put(number, name="name")
        store.delete("name")
    print(store.names())
"""


def failing(trace, call, error):
    """Every third such call fails, once the handshake is over."""
    return strace("-f", "-o", trace, f"--trace={call}", f"--inject={call}:error={error}:when=4+3")


@pytest.mark.parametrize("side", ["keeper", "member"])
def test_a_delete_is_not_repeated(side, tmp_path):
    socket, trace = tmp_path / "store.sock", tmp_path / "trace"
    keeper = failing(trace, "sendmsg", "ENOBUFS") if side == "keeper" else []
    member = failing(trace, "recvmsg", "ENOMEM") if side == "member" else []
    with started([*keeper, EBBTIDE, "serve", "--socket", socket]) as server:
        assert "serving at" in server.stderr.readline()
        assert python(PROGRAM, socket, prefix=member).stdout == "[]\n"
    assert trace.read_text().count("(INJECTED)") >= 3
