"""Skips these tests unless GPUs are pretended, and provides ranks that each have one."""

import os

import pytest

from tests.pretend.machine import VARIABLE
from tests.ranks import Ranks


def pytest_runtest_setup(item):
    if VARIABLE not in os.environ:
        pytest.skip("needs pretended GPUs: make test-pretend")


@pytest.fixture(scope="session")
def gpus():
    """Like the `ranks` fixture, with a GPU for each rank."""
    pools = Ranks("cuda")
    yield pools
    pools.close()
