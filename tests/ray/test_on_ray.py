"""All of inside/ but Ray Data's tests."""

import pytest
from inside_a_box import DATA_TESTS, DIRECTORY, run_inside


@pytest.mark.timeout(900)
def test_on_a_local_cluster():
    run_inside(DIRECTORY, *(f"--ignore={path}" for path in DATA_TESTS))
