"""Ray Data's tests have a cluster of their own, since they change its job's settings."""

import pytest
from inside_a_box import DATA_TESTS, run_inside


@pytest.mark.timeout(900)
def test_on_a_local_cluster():
    run_inside(*DATA_TESTS)
