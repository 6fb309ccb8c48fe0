"""Bytes and plain arrays have one layout in both languages."""

import numpy as np
import pytest

import ebbtide
from support import EBBTIDE, cargo_binary, python, run


@pytest.fixture
def rust(served):
    def rust(kind, name, *words, **options):
        environment = {"EBBTIDE_SOCKET": str(served)}
        return run([cargo_binary(kind, name), *words], env=environment, text=False, **options)

    return rust


def test_bytes_cross_both_ways(served, rust):
    store = ebbtide.connect(served)
    store.put(b"from\0python", name="there")
    assert rust("--bin", "ebbtide", "get", "there").stdout == b"from\0python"
    rust("--bin", "ebbtide", "put", "back", "-", input=b"from\0rust")
    assert store.get("back") == b"from\0rust"


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", "f4", "i8", "c16"])
def test_arrays_cross_both_ways(served, rust, dtype):
    store, matrix = (
        ebbtide.connect(served),
        (np.arange(60_000) % 101).astype(dtype).reshape(300, -1),
    )
    for array in [matrix, matrix.T, matrix[::7, 1:], matrix[:0]]:
        store.put(array, name="input")
        rust("--example", "transpose")
        output = store.get("output")
        assert output.dtype == dtype and np.array_equal(output, array.T)


def test_rust_says_that_it_cannot_read_a_python_value(served, rust):
    ebbtide.connect(served).put({"a": 1}, name="name")
    result = rust("--bin", "ebbtide", "get", "name", check=False)
    assert (result.returncode, result.stdout) == (2, b"") and b"a Python value" in result.stderr


@pytest.mark.parametrize("launcher", ["none", "the package's", "cargo's"])
def test_a_rust_child_shares_a_python_jobs_store(launcher):
    source = """
        import ebbtide, numpy as np, subprocess, sys
        ebbtide.put(np.array([[1, 2]]), name="input")
        subprocess.run(sys.argv[1], check=True)
        print(ebbtide.get("output").tolist())
    """
    commands = {"the package's": EBBTIDE, "cargo's": cargo_binary("--bin", "ebbtide")}
    prefix = [commands[launcher], "run", "--"] if launcher in commands else []
    result = python(source, cargo_binary("--example", "transpose"), prefix=prefix)
    assert (result.stdout, result.stderr) == ("[[1], [2]]\n", "")
