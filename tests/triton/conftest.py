import pytest
import torch

from tests.triton.helpers import INTERPRETED, ON_CPU, ON_GPU


@pytest.fixture(params=[pytest.param("cpu", marks=ON_CPU), pytest.param("cuda", marks=ON_GPU)])
def device(request):
    """Also makes torch.empty give NaN, or the largest integer, so that a read of it shows."""
    if INTERPRETED:
        from tests.pretend import interpreter

        interpreter.install()
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield request.param
    torch.use_deterministic_algorithms(before)
