"""Ray Data's tests have a cluster of their own, so that they can run beside the others."""

import pytest
from inside_a_box import DATA_TESTS, run_inside


@pytest.mark.timeout(900)
def test_on_a_local_cluster():
    run_inside(*DATA_TESTS)
