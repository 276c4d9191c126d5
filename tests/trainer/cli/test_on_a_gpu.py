"""A full run on a GPU. It imports little, as `make gpu-check` may have few packages."""

import pytest

from tests.helpers import NO_TRIAL, column, small_run


@pytest.mark.gpu
@pytest.mark.parametrize(
    "plan", ["", "fsdp_plan.cpu_offload=true fsdp_plan.ignored_modules=[head]"]
)
def test_a_gpu_run_follows_the_cpu_one(plan):
    rows = small_run("device=cuda parallel.world_size=1 precision=auto", NO_TRIAL, plan)
    assert column(rows, "loss") == pytest.approx(column(small_run(), "loss"), abs=0.02)
