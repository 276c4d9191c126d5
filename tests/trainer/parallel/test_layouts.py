"""Data- and expert-parallel layouts, and every plan, against one process."""

import pytest
import torch
import torch.distributed as dist

from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.verify.reference import Reference
from tests.helpers import CPU, assert_within_bounds, small_job
from tests.trainer.parallel.helpers import (
    ACCUMULATE,
    EFSDP,
    EP,
    FSDP,
    HEAVY_LOSSES,
    ONCE_A_STEP,
    REENTRANT,
    RICH_LAYER,
    RaggedLoader,
    assert_matches_reference,
    compare_ragged,
    train_and_report,
)

CHECKPOINT_GROUPS = "recompute_plan=full recompute_plan.num_layers=2 model.num_layers=3"
LAYOUTS = [
    (1, "train.micro_batch_size=8"),
    (1, "fsdp_plan=sublayers train.micro_batch_size=8"),
    (2, "parallel=fsdp"),
    (2, f"parallel=ddp {ONCE_A_STEP}"),
    (3, f"parallel=zero1 {ONCE_A_STEP}"),
    (3, "parallel=fsdp optimizer=sgd optimizer.momentum=0.9 model.tie_embeddings=true"),
    (2, "model.moe.num_experts=0"),
    (3, "optimizer=muon model.moe.first_dense_layers=1"),  # 3 divides no matrix's rows
    (2, f"optimizer=muon {EP}=2 {ONCE_A_STEP} optimizer.momentum=0"),
    (6, f"optimizer=muon {EP}=2 {FSDP}=3 model.moe.num_experts=4"),
    (4, f"parallel=hsdp {ACCUMULATE}"),
    # A wrong divisor for expert gradients shows at an expert size of 1, 2 or the world size.
    (4, f"{EP}=1"),
    (4, f"{EP}=2 {ACCUMULATE} {HEAVY_LOSSES}"),
    (4, f"{EP}=4"),
    # Groups of one rank, and expert replicas.
    (4, f"{EP}=2 {EFSDP}=1"),
    (4, f"parallel=ddp {EP}=2 {ONCE_A_STEP}"),
    (3, f"{EP}=3 ep_plan.backend=reference"),
    (6, f"{EP}=3 {FSDP}=2"),
    (6, f"{EP}=2 {FSDP}=3 model.moe.num_experts=4"),  # more shards than a rank has experts
    (6, f"{EP}=6 model.moe.top_k=5 model.hidden_size=40 model.moe.ffn_hidden_size=10"),
    (8, "parallel=ep8_fsdp model.moe.num_experts=8"),
    (8, f"{EP}=2 {EFSDP}=2 {FSDP}=4"),
]
PLANS = [
    "fsdp_plan=sublayers fsdp_plan.hook_modules=[layers.{*}] fsdp_plan.pregather=true",
    "fsdp_plan.apply_modules=[*] fsdp_plan.num_to_forward_prefetch=3",
    "fsdp_plan.apply_modules=[] fsdp_plan.num_to_backward_prefetch=0",
    f"fsdp_plan.ignored_modules=[*.router,embed,layers.1] {ACCUMULATE}",
    f"fsdp_plan.reshard_after_forward=false fsdp_plan.cpu_offload=true {ACCUMULATE}",
    "ep_plan.apply_modules=[layers.0.moe]",
    "ep_plan.apply_efsdp_modules=[layers.1.moe.experts]",
    f"recompute_plan=full {HEAVY_LOSSES} {ACCUMULATE}",
    f"recompute_plan=full {REENTRANT} {HEAVY_LOSSES} {ACCUMULATE}",
    f"recompute_plan.apply_modules=[embed,head,*.router,*.experts] {REENTRANT} {HEAVY_LOSSES}",
    "recompute_plan.apply_modules=[head,*.moe] fsdp_plan=sublayers model.moe.top_k=1",
    "recompute_plan=full fsdp_plan=sublayers fsdp_plan.hook_modules=[*.moe]",
    f"recompute_plan=full {REENTRANT} fsdp_plan=sublayers fsdp_plan.hook_modules=[layers.{{*}}]",
    f"{RICH_LAYER} ep_plan=mc2 fsdp_plan.apply_modules=* recompute_plan.apply_modules=*.experts",
    f"{RICH_LAYER} ep_plan=mc2 recompute_plan.apply_modules=[*.experts] {REENTRANT} {ACCUMULATE}",
    f"{RICH_LAYER} fsdp_plan.ignored_modules=[*.router,*.shared] fsdp_plan.cpu_offload=true",
    "model.moe.first_dense_layers=1 model.moe.gated=false model.moe.activation=gelu",
    f"router=balanced {ACCUMULATE}",
    f"recompute_plan=full {REENTRANT} parallel.keep_weights_gathered=true {ONCE_A_STEP}",
    f"{CHECKPOINT_GROUPS} {HEAVY_LOSSES} {ACCUMULATE}",
    f"{CHECKPOINT_GROUPS} {REENTRANT} {RICH_LAYER} fsdp_plan=sublayers {ONCE_A_STEP}",
    "recompute_plan=full recompute_plan.method=block",
    f"recompute_plan=selective {RICH_LAYER} ep_plan=mc2 {ACCUMULATE}",
    "recompute_plan=selective model.moe.first_dense_layers=1 fsdp_plan.apply_modules=[*]",
    f"recompute_plan=offload {ACCUMULATE}",
    f"recompute_plan=offload recompute_plan.apply_modules=[*] {RICH_LAYER}",
    f"optimizer=muon {RICH_LAYER} fsdp_plan.ignored_modules=[layers.1] fsdp_plan.cpu_offload=true",
]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "overrides"), LAYOUTS)
def test_layout_learns_what_one_process_learns(ranks, size, overrides):
    assert_matches_reference(ranks, size, overrides)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", PLANS)
def test_plan_changes_nothing_that_is_learnt(ranks, overrides):
    assert_matches_reference(ranks, 4, f"{EP}=2 {overrides}")


@pytest.mark.parametrize(("size", "micro"), [(1, 1), (2, 3), (3, 1)])
def test_loss_is_not_a_mean_of_means(ranks, size, micro):
    batch = f"train.seq_length=100 train.global_batch_size=6 train.micro_batch_size={micro}"
    assert_matches_reference(ranks, size, f"{EP}={size} {batch} {HEAVY_LOSSES}", compare_ragged)


def test_the_reference_does_not_depend_on_the_micro_batch_size():
    job = small_job("train.seq_length=100 train.global_batch_size=6", HEAVY_LOSSES)
    samples, gradients = open_corpus(job.config).train, []
    for micro in (1, 6):
        reference = Reference(job.config, CPU)
        reference.backward(RaggedLoader(256, 6, micro, 0, 1, CPU).training(samples, 0, 0))
        gradients.append(reference.gradients())
    assert_within_bounds(*gradients)


def clip_lopsided_gradients(job):
    run = build(job, CPU)
    tally = run.stepper.backward(run.batches(1))
    shards = run.stepper.model.shards
    before = [shard.weight.clone() for shard in shards]
    heavy = run.stepper.model.meshes["expert"].rank == 1
    for shard in shards:
        shard.grad.fill_(10 if heavy and "expert" in shard.spec.axes else 1)
    norm = run.stepper.update(tally, lr=1.0).wait().grad_norm
    moved = (before[-1] - shards[-1].weight).mean().item()
    return norm, moved, run.stepper.model.meta_model.count_parameters()[0]


@pytest.mark.parametrize(
    "overrides", ["", f"{EFSDP}=1 {FSDP}=2", "fsdp_plan.ignored_modules=[head]"]
)
def test_all_ranks_clip_by_one_norm(ranks, overrides):
    job = small_job(f"parallel.world_size=4 {EP}=2 optimizer=sgd", overrides)
    experts = 2 * 12 * 3 * 16 * 32
    for norm, moved, parameters in ranks(4, clip_lopsided_gradients, job):
        assert norm**2 == pytest.approx(parameters - experts / 2 + 100 * experts / 2, rel=1e-6)
        assert moved == pytest.approx(1 / norm, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan", ["", "parallel.keep_weights_gathered=true fsdp_plan.pregather=true"]
)
def test_evaluation_does_not_affect_training(ranks, plan):
    job = small_job(f"{EP}=2 eval.every=1 {ACCUMULATE} eval.batches=1", RICH_LAYER, plan)
    without, evaluated = (ranks(2, train_and_report, job, flag) for flag in (False, True))
    assert [result[:2] for result in evaluated] == [result[:2] for result in without]
    assert evaluated[0][2]["eval_loss"] < evaluated[0][0][0][0]


def test_evaluation_is_the_same_in_any_layout(ranks):
    """The last batch is mostly padding, and some ranks have only that."""
    held_out = "eval.every=1 eval.batches=null data.eval_fraction=0.00011 optimizer.lr=0"
    single = ranks(1, train_and_report, small_job(held_out), True)[0][2]
    sharded = ranks(4, train_and_report, small_job(held_out, f"{EP}=4"), True)[0][2]
    assert sharded["eval_loss"] == pytest.approx(single["eval_loss"], abs=1e-5)


def poison_one_rank_once(job):
    run, history = build(job, CPU), []
    stepper = run.stepper
    for step in (1, 2, 3):
        tally = stepper.backward(run.batches(step))
        if step == 2 and dist.get_rank() == 1:
            next(s for s in stepper.model.shards if "expert" in s.spec.axes).grad[0] = torch.nan
        skipped = stepper.update(tally, 1e-3).wait().skipped
        weights = sum(float(shard.weight.abs().sum()) for shard in stepper.model.shards)
        history.append(
            (skipped, weights, stepper.model.stages[0].module.routers()[0].bias.tolist())
        )
    return history


def test_one_ranks_nan_skips_the_update_on_all(ranks):
    for first, second, third in ranks(
        2, poison_one_rank_once, small_job(f"{EP}=2 router=sigmoid_bias")
    ):
        assert (first[0], second[0], third[0]) == (False, True, False)
        assert first[1] == second[1] != third[1]
        assert first[2] == second[2] != third[2]
