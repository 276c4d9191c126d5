"""The kernels inside the trainer, from the command that a user types."""

import os
import sys

import pytest
import torch

from tests.helpers import SMALL, shell

pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
VERIFY = [sys.executable, "-m", "trainer", "verify", *SMALL, "ep_plan.backend=triton"]
TINY = ["train.global_batch_size=2", "model.num_layers=1", "model.moe.num_experts=4"]


@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
def test_verify_passes_with_expert_parallelism_and_recompute():
    result = shell(*VERIFY, *TINY, "parallel=ep2_fsdp", "recompute_plan=full")
    assert "PASSED" in result.stdout, result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.skipif(INTERPRETED, reason="runs the compiled kernels")
def test_verify_passes_on_a_gpu():
    ranks = min(2, torch.cuda.device_count())
    layout = f"parallel.world_size={ranks}", f"parallel.expert_parallel_size={ranks}"
    result = shell(*VERIFY, "device=cuda", *layout)
    assert "PASSED" in result.stdout, result.stdout + result.stderr
