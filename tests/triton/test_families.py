"""The kernels of the newer families: ours in the trainer, and flash-linear-attention's."""

import contextlib
import sys

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.autotuner import Autotuner

from benchmarks.layouts import FAMILIES
from meshmoe.models.build import unsharded_model, use_kernels
from meshmoe.trainer.checks.cases.adapted_experts import AdaptedExpertsCase
from meshmoe.trainer.checks.cases.experts import ExpertsCase
from meshmoe.trainer.checks.cases.linear_attention import LinearAttentionCase
from meshmoe.trainer.checks.check import KernelCheck
from tests.helpers import shell, small_config
from tests.triton.helpers import INTERPRETED, ON_CPU
from tests.triton.test_command import VERIFY


@pytest.mark.parametrize("width", [24, 136])
def test_clamped_experts_with_a_bias(device, width):
    case = ExpertsCase(40, 32, width, 5, 2, load="uneven", activation="clamped_swiglu", bias=True)
    result = KernelCheck(case, "triton", "fp32", timed=False)(torch.device(device))
    assert result.passed, result


@pytest.mark.parametrize(("rank", "nf4"), [(3, False), (16, True)])
def test_experts_with_adapters(device, rank, nf4):
    case = AdaptedExpertsCase(40, 72, 24, 5, 2, load="uneven", bias=True, rank=rank, nf4=nf4)
    result = KernelCheck(case, "triton", "fp32", timed=False)(torch.device(device))
    assert result.passed, result


@ON_CPU
def test_verify_passes_with_a_soft_cap_and_zero_centred_norms():
    settings = f"{FAMILIES['gemma4']} model.norm=zero_centered_rms train.steps=1"
    tiny = "train.global_batch_size=2", "model.moe.num_experts=4", "parallel.world_size=1"
    result = shell(*VERIFY, *settings.split(), *tiny, timeout=280)
    assert "PASSED" in result.stdout, result.stdout + result.stderr


class LoopIndex(int):
    """In Triton's interpreter a loop's index is an int, which lacks a tensor's cast."""

    def to(self, dtype):
        return self


@pytest.fixture
def fla(monkeypatch):
    """Without a GPU, run its real kernels in the interpreter, with the first tile sizes."""
    for name in ("gated_delta_rule", "simple_gla"):
        pytest.importorskip(f"fla.ops.{name}")
    if not INTERPRETED:
        return
    monkeypatch.setattr(torch.cpu, "device", lambda _: contextlib.nullcontext(), raising=False)
    monkeypatch.setattr(Autotuner, "prune_configs", lambda self, _: self.configs[:1])
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [1.0] * 3)
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda *args: args[-1]())
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops"):
            monkeypatch.setattr(module, "range", lambda *n: map(LoopIndex, range(*n)), False)


@pytest.mark.usefixtures("fla")
@pytest.mark.parametrize("delta_rule", [True, False])
def test_flash_linear_attention_passes_doctors_check(device, delta_rule):
    case = LinearAttentionCase(2, 70, 1, 2, 16, 16, delta_rule, documents=True)
    precision = "fp32" if INTERPRETED else "bf16"  # on a GPU, its fp32 matmuls are TF32
    result = KernelCheck(case, "fla", precision, timed=False)(torch.device(device))
    assert result.passed, result


@ON_CPU
@pytest.mark.usefixtures("fla")
def test_a_hybrid_model_gives_the_same_logits_with_it():
    hybrid = "model.token_mixers=[delta_net,mamba] model.vocab_size=50"
    config = small_config(hybrid, "kernels.linear_attention=fla")
    model, tokens = unsharded_model(config.model, torch.device("cpu"), 0), torch.arange(20)[None]
    expected = model.logits(tokens)
    use_kernels(model, config.kernels)
    logits = model.logits(tokens)
    assert not torch.equal(logits, expected)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
