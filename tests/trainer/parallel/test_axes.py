"""The tensor, context and pipeline axes, alone and mixed, against one process."""

import itertools
from typing import get_args

import pytest

from benchmarks.layouts import drawn
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.config.stages import ScheduleName
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.verify.compare import compare
from tests.helpers import CPU, compose, small_job
from tests.trainer.parallel.test_layouts import (
    ACCUMULATE,
    EP,
    HEAVY_LOSSES,
    RICH_LAYER,
    check,
    compare_ragged,
    train_and_report,
)

TP, ETP, PP, RING, ULYSSES = (
    KEYS[axis] for axis in ("tensor", "expert_tensor", "pipeline", "ring", "ulysses")
)
PAIRS = set(itertools.combinations(KEYS, 2))


def pairs_in(overrides):
    return {pair for pair in PAIRS if all(f"{KEYS[axis]}=1" not in overrides for axis in pair)}


def few_that_cover_every_pair():
    """Of the layouts that `python -m benchmarks.layouts` verifies."""
    layouts, left = list(itertools.islice(drawn(0), 200)), set(PAIRS)
    while left:
        best = max(layouts, key=lambda overrides: len(pairs_in(overrides) & left))
        assert pairs_in(best) & left, f"no drawn layout has {left}"
        left -= pairs_in(best)
        axes = (axis for axis, key in KEYS.items() if f"{key}=1" not in best)
        yield pytest.param(best, id="-".join(axes))


@pytest.mark.parametrize("overrides", list(few_that_cover_every_pair()))
def test_every_pair_of_axes_learns_what_one_process_learns(ranks, overrides):
    job = prepare_job(compose(*overrides, "precision=fp32"))
    report = ranks(job.layout.world_size, compare, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        # Tensor ranks spent on experts in each split, with 2 key-value heads for 4 ranks.
        (4, f"{TP}=4 {ETP}=4 model.vocab_size=301 model.make_vocab_size_divisible_by=1"),
        (4, f"{TP}=4 {ETP}=2 {EP}=2 {RICH_LAYER} model.tie_embeddings=true"),
        (4, f"{TP}=4 {EP}=4 parallel.sequence_parallel=false model.vocab_size=257"),
        (4, f"{ULYSSES}=4 {RICH_LAYER} model.num_query_groups=1"),
        (4, f"{RING}=4 train.micro_batch_size=8 recompute_plan=full"),
        (2, f"{TP}=2 tp_plan.sequence_parallel=[layers.0.ffn_norm] model.moe.first_dense_layers=1"),
        (
            2,
            f"{TP}=2 model.moe.first_dense_layers=1 tp_plan.rowwise_parallel=[layers.1.*.o_proj] "
            "tp_plan.colwise_parallel=[layers.1.*.q_proj,layers.1.*.k_proj,layers.1.*.v_proj]",
        ),
        (3, f"{PP}=3 parallel.layers_per_stage=[0,2,0] model.tie_embeddings=true {RICH_LAYER}"),
    ],
)
def test_router_gradients_do_not_scale_with_an_axis(ranks, size, overrides):
    check(ranks, size, f"{overrides} {HEAVY_LOSSES}")


@pytest.mark.parametrize("schedule", get_args(ScheduleName))
def test_router_gradients_of_early_stages_do_not_depend_on_the_schedule(ranks, schedule):
    layout = f"{PP}=2 parallel.pipeline_schedule={schedule} train.micro_batch_size=6"
    model = "model.num_layers=4 model.tie_embeddings=true router=sigmoid_bias"
    check(ranks, 2, f"{layout} {model} {HEAVY_LOSSES}")


@pytest.mark.parametrize("layout", [f"{TP}=2 {RING}=2", f"{PP}=2 {ULYSSES}=2"])
def test_loss_is_no_mean_of_means_where_a_rank_has_no_labels(ranks, layout):
    batch = "train.seq_length=100 train.global_batch_size=6 train.micro_batch_size=1"
    check(ranks, 4, f"{layout} {batch} {HEAVY_LOSSES}", compare_ragged)


POSTPONING = f"{PP}=2 parallel.pipeline_schedule=zero_bubble {ACCUMULATE}"


def test_gradients_that_are_put_off_reduce_in_16_bits_too(ranks):
    def losses(schedule):
        job = small_job("parallel.world_size=4 precision=bf16", POSTPONING, schedule)
        return [step[0] for step in ranks(4, train_and_report, job)[0][0]]

    assert losses("") == pytest.approx(losses("parallel.pipeline_schedule=1f1b"), abs=1e-3)


def test_an_idle_expert_rank_reduces_when_its_busy_peers_do(ranks):
    few = "model.moe.num_experts=2 model.moe.top_k=1 train.seq_length=2 train.global_batch_size=16"
    check(ranks, 8, f"{POSTPONING} {EP}=2 {few} train.micro_batch_size=1")


def norm_of_ones(job):
    run = build(job, CPU)
    tally = run.stepper.backward(run.batches(1))
    for shard in run.stepper.model.shards:
        shard.grad.fill_(1)
    return run.stepper.update(tally, lr=0.0).wait().grad_norm


@pytest.mark.parametrize(
    ("size", "layout"),
    [(2, f"{TP}=2 {EP}=2"), (4, f"{TP}=4 {ETP}=2"), (4, f"{PP}=2 {TP}=2 {EP}=2")],
)
def test_the_norm_counts_every_parameter_once(ranks, size, layout):
    """Tied, padded, held alike by tensor ranks, or cut."""
    job = small_job(layout, "model.tie_embeddings=true model.vocab_size=301")
    attention, experts, router = 32 * (32 + 16 + 16 + 32), 12 * 3 * 16 * 32, 12 * 32
    parameters = 301 * 32 + 2 * (attention + experts + router + 2 * 32 + 2 * 8) + 32
    for norm in ranks(size, norm_of_ones, job):
        assert norm**2 == pytest.approx(parameters, abs=0.1)


@pytest.mark.parametrize("layout", [f"{PP}=2 {TP}=2", f"{RING}=2 {ULYSSES}=2"])
def test_evaluation_and_logged_figures_are_one_processes(ranks, layout):
    settings = "eval.every=1 eval.batches=null data.eval_fraction=0.00011 optimizer.lr=0"
    settings += " model.tie_embeddings=true model.vocab_size=301 router=sigmoid_bias"
    settings += " train.steps=2 " + HEAVY_LOSSES
    steps, _, evaluated = ranks(1, train_and_report, small_job(settings), True)[0]
    for seen, _, losses in ranks(4, train_and_report, small_job(settings, layout), True):
        assert losses == pytest.approx(evaluated, abs=1e-5)
        for ours, theirs in zip(seen, steps, strict=True):
            assert ours[:3] == pytest.approx(theirs[:3], abs=1e-5) and ours[3] == theirs[3]
