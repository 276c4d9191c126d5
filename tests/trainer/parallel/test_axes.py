"""Tensor, context and pipeline parallelism, alone and combined, against one process."""

import itertools

import pytest

from benchmarks.axes import held_bytes
from benchmarks.layouts import random_layouts
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.verify.compare import compare
from meshmoe.trainer.verify.precision import in_fp32
from tests.helpers import CPU, compose, small_job
from tests.trainer.parallel.helpers import (
    EP,
    ETP,
    HEAVY_LOSSES,
    PP,
    RICH_LAYER,
    RING,
    TP,
    ULYSSES,
    assert_matches_reference,
    compare_ragged,
    train_and_report,
)

PAIRS = set(itertools.combinations(KEYS, 2))


def pairs_in(overrides):
    return {pair for pair in PAIRS if all(f"{KEYS[axis]}=1" not in overrides for axis in pair)}


def layouts_covering_every_pair():
    """Greedily choose a few of the layouts that `python -m benchmarks.layouts` verifies."""
    layouts, left = list(itertools.islice(random_layouts(0), 200)), set(PAIRS)
    while left:
        best = max(layouts, key=lambda overrides: len(pairs_in(overrides) & left))
        assert pairs_in(best) & left, f"no drawn layout has {left}"
        left -= pairs_in(best)
        axes = (axis for axis, key in KEYS.items() if f"{key}=1" not in best)
        yield pytest.param(best, id="-".join(axes))


@pytest.mark.slow
@pytest.mark.parametrize("overrides", list(layouts_covering_every_pair()))
def test_every_pair_of_axes_learns_what_one_process_learns(ranks, overrides):
    job = in_fp32(prepare_job(compose(*overrides, "precision=fp32")))
    report = ranks(job.layout.world_size, compare, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        # Each split of 4 tensor ranks into ETP x EP, with only 2 KV heads.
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
    assert_matches_reference(ranks, size, f"{overrides} {HEAVY_LOSSES}")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [f"{TP}=2 {RING}=2", f"{PP}=2 {ULYSSES}=2"])
def test_loss_is_not_a_mean_of_means_when_a_rank_has_no_labels(ranks, layout):
    batch = "train.seq_length=100 train.global_batch_size=6 train.micro_batch_size=1"
    assert_matches_reference(ranks, 4, f"{layout} {batch} {HEAVY_LOSSES}", compare_ragged)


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
def test_the_grad_norm_counts_every_parameter_once(ranks, size, layout):
    """A parameter may be tied, padded, sharded, or replicated across tensor ranks."""
    job = small_job(layout, "model.tie_embeddings=true model.vocab_size=301")
    attention, experts, router = 32 * (32 + 16 + 16 + 32), 12 * 3 * 16 * 32, 12 * 32
    parameters = 301 * 32 + 2 * (attention + experts + router + 2 * 32 + 2 * 8) + 32
    for norm in ranks(size, norm_of_ones, job):
        assert norm**2 == pytest.approx(parameters, abs=0.1)


@pytest.mark.parametrize("layout", [f"{PP}=2 {TP}=2", f"{RING}=2 {ULYSSES}=2"])
def test_evaluation_and_logged_metrics_match_one_process(ranks, layout):
    settings = "eval.every=1 eval.batches=null data.eval_fraction=0.00011 optimizer.lr=0"
    settings += " model.tie_embeddings=true model.vocab_size=301 router=sigmoid_bias"
    settings += " train.steps=2 " + HEAVY_LOSSES
    steps, _, evaluated = ranks(1, train_and_report, small_job(settings), True)[0]
    for seen, _, losses in ranks(4, train_and_report, small_job(settings, layout), True):
        assert losses == pytest.approx(evaluated, abs=1e-5)
        for ours, theirs in zip(seen, steps, strict=True):
            assert ours[:3] == pytest.approx(theirs[:3], abs=1e-5) and ours[3] == theirs[3]


@pytest.mark.parametrize("layout", ["tp2_fsdp", "pp2_fsdp"])
def test_tensor_and_pipeline_halve_weights_and_optimizer_state(ranks, layout):
    (unsharded,) = ranks(1, held_bytes, small_job(), CPU)
    assert max(ranks(2, held_bytes, small_job(f"parallel={layout}"), CPU)) <= 0.6 * unsharded
