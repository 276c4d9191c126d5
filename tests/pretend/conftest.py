import os

import pytest

from tests.pretend.machine import VARIABLE


def pytest_runtest_setup(item):
    if VARIABLE not in os.environ:
        pytest.skip("needs pretended GPUs: make test-pretend")
