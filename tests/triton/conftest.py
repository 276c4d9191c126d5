"""The `device` fixture, which runs a test under Triton's interpreter or on a GPU."""

import pytest
import torch

from tests.triton.helpers import INTERPRETED, ON_CPU, ON_GPU


@pytest.fixture(params=[pytest.param("cpu", marks=ON_CPU), pytest.param("cuda", marks=ON_GPU)])
def device(request):
    """Yield the device. Meanwhile torch.empty gives NaN, so that uninitialised reads show."""
    if INTERPRETED:
        from tests.pretend import interpreter

        interpreter.install()
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield request.param
    torch.use_deterministic_algorithms(before)
