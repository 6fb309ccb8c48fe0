import os

import pytest

# A developer's own store must not become the tests'.
for name in [name for name in os.environ if name.startswith("EBBTIDE_")]:
    del os.environ[name]


@pytest.fixture
def store():
    import ebbtide

    with ebbtide.connect(limit="512MiB") as store:
        yield store
