"""A comparison fails where it has nothing to compare: no steps, a NaN, or a missing tensor."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from meshmoe.trainer.engine.build import build
from meshmoe.trainer.verify.compare import _compare_router_metrics, compare, compare_run
from meshmoe.trainer.verify.low_precision import compare_in_low_precision
from meshmoe.trainer.verify.reference import Reference
from meshmoe.trainer.verify.tensors import (
    max_over_ranks,
    sync_buffers,
    sync_gradients,
    sync_weights,
)
from tests.helpers import CPU, small_job

TWO_RANKS = "parallel=ddp parallel.world_size=2 router=sigmoid_bias model.num_layers=1"
BIAS = "layers.0.moe.router.bias"


def mismatches(findings):
    return [finding.parameter for finding in findings if not finding.within_bound]


def run_and_reference(job):
    return build(job, CPU), Reference(job.config, CPU) if dist.get_rank() == 0 else None


@pytest.mark.parametrize("comparison", [compare, compare_in_low_precision])
def test_zero_steps_do_not_pass(ranks, comparison):
    job = replace(small_job(TWO_RANKS, "precision=bf16"), steps=0)
    for report in ranks(2, comparison, job, CPU):
        assert not report.passed and not mismatches(report.findings)


def nan_on_one_rank(job, culprit):
    run, reference = run_and_reference(job)
    gap = torch.zeros((), dtype=torch.float64)
    if dist.get_rank() == culprit:
        gap.fill_(torch.nan)
        run.stepper.model.shards[0].weight[0, 0] = torch.nan
        run.stepper.model.buffers()[BIAS][0] = torch.nan
    findings = sync_weights(run, reference, 1) + sync_buffers(run, reference, 1)
    return max_over_ranks(gap), mismatches(findings)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_nan_on_any_rank_is_a_mismatch_on_all(ranks, culprit):
    results = ranks(2, nan_on_one_rank, small_job(TWO_RANKS), culprit)
    assert results == [(torch.inf, ["embed.weight", BIAS])] * 2


def without_the_embedding(job, side):
    run, reference = run_and_reference(job)
    if side == "layout":
        del run.stepper.model.shards[0]
    elif reference is not None:
        del reference.model.embed.weight
    return mismatches(sync_weights(run, reference, 1))


@pytest.mark.parametrize("side", ["layout", "reference"])
def test_a_weight_that_one_side_lacks_is_a_mismatch(ranks, side):
    assert ranks(2, without_the_embedding, small_job(TWO_RANKS), side) == [["embed.weight"]] * 2


def frozen_on_one_side(layout_job, reference_job):
    run, reference = build(layout_job, CPU), Reference(reference_job.config, CPU)
    reference.backward(run.batches(1))
    run.stepper.backward(run.batches(1))
    return mismatches(sync_gradients(run, reference, 1))


def test_a_gradient_that_one_side_lacks_is_a_mismatch(ranks):
    trained, frozen = small_job(), small_job("train.freeze=[embed]")
    assert ranks(1, frozen_on_one_side, frozen, trained) == [["embed.weight"]]
    assert ranks(1, frozen_on_one_side, trained, frozen) == [["embed.weight"]]


def compare_without_buffers(job):
    run = build(job, CPU)
    with mock.patch.object(type(run.stepper.model), "buffers", lambda model: {}):
        return compare_run(run)


def test_a_buffer_that_no_rank_holds_is_a_mismatch(ranks):
    report = ranks(2, compare_without_buffers, small_job(TWO_RANKS, "train.steps=1"))[0]
    assert mismatches(report.findings) == [BIAS]


@pytest.mark.parametrize(("layout", "reference"), [({}, {"margin": 0.0}), ({"margin": 0.0}, {})])
def test_a_router_metric_that_one_side_lacks_is_a_mismatch(layout, reference):
    (finding,) = _compare_router_metrics(layout, mock.Mock(metrics={0: reference}), 1)
    assert finding.quantity == "router/margin" and not finding.within_bound
