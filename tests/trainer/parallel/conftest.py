import pytest

from tests.helpers import small_job
from tests.trainer.parallel.trace import trace_step


@pytest.fixture
def trace(ranks):
    """Return a function that trains one step with some overrides, and gives rank 0's events."""

    def run(*overrides, size=2):
        return ranks(size, trace_step, small_job(f"parallel.world_size={size}", *overrides))[0]

    return run
