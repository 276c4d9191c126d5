import os

import pytest

from tests.pretend.machine import VARIABLE
from tests.ranks import Ranks


def pytest_runtest_setup(item):
    if VARIABLE not in os.environ:
        pytest.skip("needs pretended GPUs: make test-pretend")


@pytest.fixture(scope="session")
def gpus():
    """As `ranks`, each on its own GPU."""
    pools = Ranks("cuda")
    yield pools
    pools.close()
