"""The kernels inside the trainer, from the command that a user types."""

import sys
from unittest import mock

import pytest
import torch

from meshmoe.trainer.engine.build import build
from tests.helpers import CPU, SMALL, shell, small_job
from tests.triton.helpers import INTERPRETED, ON_CPU

pytest.importorskip("triton")

LAUNCHES = {
    "ep_plan.backend": {"_glu_kernel", "_glu_backward_kernel", "_matmul_kernel", "_wgrad_kernel"},
    "kernels.norm": {"_norm_kernel", "_norm_backward_kernel"},
    "kernels.rope": {"_rope_kernel", "_rope_backward_kernel"},
    "kernels.router": {"_route_kernel", "_route_backward_kernel"},
    "kernels.permute": {"_permute_kernel"},
    "kernels.loss": {"_logsumexp_kernel", "_grad_logits_kernel"},
}
VERIFY = [sys.executable, "-m", "meshmoe", "verify", *SMALL, *(f"{k}=triton" for k in LAUNCHES)]
TINY = "train.global_batch_size=2 model.num_layers=1 model.moe.num_experts=4"
DEEPSEEK = (
    "router=deepseek_v3 model.moe.num_experts=16 model.moe.num_shared_experts=1 model.qk_norm=none "
    "model.latent.kv_rank=8 model.num_query_groups=null"
)


def launched(job):
    from triton.runtime.interpreter import InterpretedFunction

    run, names, launch = build(job, CPU), set(), InterpretedFunction.run

    def recording(kernel, *args, **kwargs):
        names.add(kernel.__name__)
        return launch(kernel, *args, **kwargs)

    with mock.patch.object(InterpretedFunction, "run", recording):
        run.stepper.backward(run.batches(1))
    return names


@ON_CPU
def test_each_kernel_key_launches_its_kernels(ranks):
    for key, kernels in LAUNCHES.items():
        names = ranks(2, launched, small_job(TINY, f"parallel=ep2_fsdp {key}=triton"))[0]
        assert names & set().union(*LAUNCHES.values()) == kernels, key


@ON_CPU
@pytest.mark.parametrize(
    "settings",
    ["parallel=ep2_fsdp recompute_plan=full", f"parallel=tp2_ep2_fsdp ep_plan=mc2 {DEEPSEEK}"],
    ids=["qwen", "deepseek"],
)
def test_verify_passes_through_all_of_the_kernels(settings):
    result = shell(*VERIFY, *f"{TINY} train.steps=2 {settings}".split(), timeout=280)
    assert "PASSED" in result.stdout, result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.skipif(INTERPRETED, reason="runs the compiled kernels")
def test_verify_passes_on_a_gpu():
    ranks = min(2, torch.cuda.device_count())
    layout = f"parallel.world_size={ranks}", f"parallel.expert_parallel_size={ranks}"
    result = shell(*VERIFY, "device=cuda", "precision=auto", "kernels.attention=torch", *layout)
    assert "PASSED" in result.stdout, result.stdout + result.stderr
