import os
import signal

import pytest

pytest.register_assert_rewrite("support", "actors", "patterns", "nodes", "planting")

# A developer's own store must not become the tests'.
for name in [name for name in os.environ if name.startswith("EBBTIDE_")]:
    del os.environ[name]

# A shell starts background jobs with Ctrl-C ignored, which their children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def store():
    import ebbtide

    with ebbtide.connect(limit="512MiB") as store:
        yield store


@pytest.fixture
def served(tmp_path):
    """The socket of a running `ebbtide serve`."""
    from support import serving

    with serving(tmp_path / "store.sock", "--limit", "256MiB"):
        yield tmp_path / "store.sock"


@pytest.fixture
def node():
    """A place for a store with tenants, which is yet to be configured and started."""
    from nodes import new_node

    with new_node() as node:
        yield node


@pytest.fixture
def fork():
    """Starts actors, and kills those that the test leaves."""
    from actors import Cast

    with Cast() as cast:
        yield cast.fork


@pytest.fixture
def cgroup():
    """A memory cgroup of 512 MiB. List it before `fork`, so that it outlasts the actors."""
    from cgroups import memory_cgroup

    with memory_cgroup(512 << 20) as cgroup:
        yield cgroup
