import pytest

from benchmarks.recompute import kept_bytes
from tests.helpers import CPU, small_job


@pytest.fixture
def kept(ranks):
    """Return a function from overrides to the bytes saved on the device, and those offloaded."""
    return lambda *overrides: ranks(1, kept_bytes, small_job(*overrides), CPU)[0]
