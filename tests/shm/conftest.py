import functools
import shutil

import pytest
from boxes import PROGRAMS, Box

from support import need, run


@pytest.fixture
def box():
    with Box() as box:
        yield box


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Builds one of the C programs."""

    @functools.cache
    def build(name, *options, compiler="gcc"):
        need(shutil.which(compiler), compiler)
        program = tmp_path_factory.mktemp("compiled") / name
        source = PROGRAMS / f"{name}.c"
        run([compiler, "-O2", source, "-o", program, *options, "-pthread", "-lrt"])
        return program

    return build
