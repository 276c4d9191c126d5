"""The comparison in bf16 and fp16: correct layouts pass it, and planted faults do not."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from meshmoe.models.attention.base import Attention
from meshmoe.models.attention.mixer import Documents
from meshmoe.models.attention.sdpa import causal_attention
from meshmoe.models.layers.embedding import lookup
from meshmoe.models.layers.linear import Linear
from meshmoe.models.moe.layer import Experts
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.verify.low_precision import (
    compare_in_low_precision,
    compare_run_in_low_precision,
)
from meshmoe.trainer.verify.rounded_attention import rounded_attention
from tests.helpers import CPU, small_job

TINY = "model.num_layers=2 train.steps=2 train.global_batch_size=8"
MLA = "model.latent.kv_rank=8 model.latent.value_dim=4 model.num_query_groups=null"
GROUPS = (
    "model.moe.router.score=sigmoid model.moe.router.num_groups=3 model.moe.router.top_groups=2"
)


def over_seeds(job, seeds):
    jobs = (replace(job, config=replace(job.config, seed=seed)) for seed in seeds)
    return [compare_in_low_precision(one, CPU) for one in jobs]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "precision=bf16 parallel=ep2_fsdp optimizer=muon recompute_plan=full",
        f"precision=fp16 parallel=ep2_fsdp ep_plan=allgather {GROUPS}",
        "precision=bf16 parallel=tp2_fsdp model.tie_embeddings=true",
        "precision=fp16 parallel=pp2_fsdp",
        "precision=bf16 parallel=ring2_fsdp model.sliding_window=3",
        f"precision=fp16 parallel=ulysses2_fsdp model.qk_norm=none {MLA}",
        "parallel=fsdp parallel.world_size=2 fsdp_plan.reduce_dtype=bf16 train.micro_batch_size=1",
    ],
)
def test_a_correct_layout_passes(ranks, layout):
    for report in ranks(2, over_seeds, small_job(TINY, layout), range(3))[0]:
        assert report.passed, "\n".join(report.lines())
        # Its bounds are tight: rounding is below 1% of the gradient, where a third is the limit.
        assert 0 < report.worst("rounding alone").ratio < 0.03


def modules(run, kind):
    return [one for one in run.stepper.model.stages[0].module.modules() if isinstance(one, kind)]


def wrong_softmax_scale(run):
    for attention in modules(run, Attention):
        attention.core = lambda q, *rest: causal_attention(q * 1.05, *rest)


def dropped_pair(run):
    """One (token, expert) pair of each micro-batch, as at the ragged end of a tile."""
    for experts in modules(run, Experts):

        def backend(tokens, routing, matrices, backend=experts.backend):
            weights = routing.weights.clone()
            weights[-1, -1] = 0
            return backend(tokens, routing._replace(weights=weights), matrices)

        experts.backend = backend


def wgrad_summed_in_low_precision(run):
    def token_by_token(x, weight):
        """Each token looks the weight up, and a CPU sums a lookup's gradients in its dtype."""
        rows = x.flatten(0, 1)[:, None]
        copies = F.embedding(torch.zeros(len(rows), dtype=torch.int64), weight.view(1, -1))
        return (rows @ copies.view(-1, *weight.shape).mT).view(*x.shape[:2], -1)

    projection = modules(run, Attention)[0].o_proj
    projection.forward = lambda x: token_by_token(x, projection.weight)


def stale_weights(run):
    """The working copies are cast in the first step only."""
    update = run.stepper.update

    def update_and_forget(*args):
        mock.patch("meshmoe.trainer.compat.foreach_copy").start()
        return update(*args)

    run.stepper.update = update_and_forget


def compare_with(fault, job):
    run = build(job, CPU)
    fault(run)
    try:
        return compare_run_in_low_precision(run), run.stepper.loss_scale.value.item()
    finally:
        mock.patch.stopall()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("fault", "settings", "parameter"),
    [
        (wrong_softmax_scale, "", "attention"),
        (dropped_pair, "", "moe"),
        (wgrad_summed_in_low_precision, "train.global_batch_size=64 train.steps=1", "o_proj"),
        (stale_weights, "", ""),
    ],
)
def test_a_planted_fault_fails(ranks, fault, settings, parameter, precision):
    job = small_job(TINY, f"precision={precision} model.num_layers=1", settings)
    ((report, _),) = ranks(1, compare_with, fault, job)
    worst = report.worst("gradient")
    assert worst.ratio > 1 and parameter in worst.parameter
    assert report.verdict().startswith(f"FAILED: in {precision}")


def fault_shared_with_the_reference(run):
    forward = Linear.forward

    def negated_in_bf16(linear, x):
        return forward(linear, x if x.dtype == torch.float32 else -x)

    mock.patch.object(Linear, "forward", negated_in_bf16).start()


def too_high_a_loss_scale(run):
    run.stepper.loss_scale.value.fill_(2.0**24)


def test_an_overflow_lowers_the_loss_scale_and_does_not_fail(ranks):
    job = small_job(TINY, "precision=fp16 parallel=fsdp parallel.world_size=2 model.num_layers=1")
    report, scale = ranks(2, compare_with, too_high_a_loss_scale, job)[0]
    assert report.passed and 2**10 < scale < 2**24


def test_a_fault_that_the_reference_shares_does_not_widen_the_bounds_in_silence(ranks):
    job = small_job(TINY, "precision=bf16 model.num_layers=1")
    ((report, _),) = ranks(1, compare_with, fault_shared_with_the_reference, job)
    assert report.worst("gradient").ratio < 1
    assert report.verdict() == "FAILED: bf16 loses this model's gradient, even in one process."


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("packed", [False, True])
def test_rounded_attention_matches_causal_attention_in_fp32(monkeypatch, packed, window):
    monkeypatch.setattr("meshmoe.trainer.verify.rounded_attention._MAX_SCORES", 2 * 4 * 16 * 5)
    torch.manual_seed(0)
    documents = Documents(torch.rand(2, 16) < 0.15) if packed else None
    shapes = (2, 4, 16, 8), (2, 2, 16, 8), (2, 2, 16, 6)
    inputs, grad = [torch.randn(s, requires_grad=True) for s in shapes], torch.randn(2, 4, 16, 6)
    outs = (f(*inputs, window, documents, "auto") for f in (rounded_attention, causal_attention))
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, inputs, grad)] for out in outs))


def test_a_repeated_tokens_gradient_is_summed_in_fp32():
    weight = torch.randn(4, 8).bfloat16().requires_grad_()
    tokens = torch.tensor([1] * 1024 + [2, 0, 2, 3]).view(2, -1)
    out = lookup(tokens, weight, 3)
    out.sum().backward()
    assert torch.equal(out, weight[tokens])
    assert weight.grad[:, 0].tolist() == [1, 1024, 2, 0]  # a sum in bf16 stops at 256
