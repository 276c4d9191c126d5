"""The vision encoder's layouts, beside the decoder's axes, against one process."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.layouts import FAMILIES, WIDER_DELTA_NET
from meshmoe.models.vision.encoder import VisionEncoder
from meshmoe.models.vision.images import Image
from meshmoe.trainer.config.layout import Sizes
from meshmoe.trainer.config.vision_plan import VisionPlanConfig
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.evaluate import evaluate
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.vision.exchange import Exchange
from meshmoe.trainer.parallel.vision.schedule import balance, schedule
from meshmoe.trainer.verify import low_precision
from tests.helpers import CPU, small_job, small_run
from tests.images import image_corpus
from tests.trainer.parallel.helpers import (
    EP,
    ETP,
    HEAVY_LOSSES,
    PP,
    REENTRANT,
    RING,
    TP,
    ULYSSES,
    assert_matches_reference,
)

ENCODER = (
    "model.vision.num_layers=2 model.vision.hidden_size=32 model.vision.ffn_hidden_size=16 "
    "model.vision.patch_size=4 model.vision.deepstack_layers=[0,1] train.seq_length=64"
)
V_FSDP, V_TP, V_ULYSSES = (
    f"vision_plan.{axis}_parallel_size" for axis in ("fully_shard", "tensor", "ulysses")
)
APART = "vision_plan=dist_train vision_plan.world_size"
LORA = "lora=all lora.rank=3 optimizer.lr=0.01 lora.apply_modules=['layers.{*}',vision]"


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    image_corpus(folder / "many", rows=200)
    image_corpus(folder / "few", rows=200, share=0.04, seed=6)
    image_corpus(folder / "pairs", rows=100, pairs=True)
    return folder


@pytest.fixture(scope="module")
def settings(corpora):
    def with_data(name="many"):
        data = f"data=tokens data.path={corpora / name}"
        return f"{ENCODER} {data} train.global_batch_size=4 model.init_std=0.1 eval.every=3"

    return with_data


def pipeline(name):
    return f"{PP}=2 parallel.pipeline_schedule={name} train.micro_batch_size=1"


@pytest.mark.parametrize(
    ("data", "overrides"),
    [
        ("many", f"{pipeline('1f1b')} {TP}=2 {V_ULYSSES}=2 optimizer=muon"),
        ("few", f"{APART}=2 {RING}=2 {EP}=2 optimizer.vision_lr=0.01"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("few", f"{EP}=4 vision_plan.max_saved_patches=0 fsdp_plan.cpu_offload=true"),
                (
                    "many",
                    f"{RING}=2 {ULYSSES}=2 {V_TP}=2 {V_FSDP}=1 vision_plan.micro_batch_size=1",
                ),
                ("many", f"{TP}=2 {ETP}=2 parallel.sequence_parallel=false {V_TP}=2 {V_ULYSSES}=2"),
                ("few", f"{EP}=2 train.freeze=[*,!vision.merger] recompute_plan=full {REENTRANT}"),
                ("many", f"{APART}=2 {V_TP}=2 {pipeline('zbv')} model.num_layers=4 {LORA}"),
                ("many", f"{APART}=3 model.mtp.num_layers=1 vision_plan.balance=false"),
                ("pairs", f"{APART}=2 {V_ULYSSES}=2 {TP}=2 objective=dpo"),
                (
                    "many",
                    f"{ULYSSES}=2 {FAMILIES['qwen3_5']} {WIDER_DELTA_NET} train.freeze=[vision]",
                ),
            ]
        ),
    ],
    ids=lambda _: "",
)
def test_any_pair_of_layouts_learns_what_one_process_learns(ranks, settings, data, overrides):
    assert_matches_reference(ranks, 4, f"{settings(data)} {HEAVY_LOSSES} {overrides}")


def test_the_sparse_corpus_has_steps_with_no_image_and_steps_with_one(ranks, settings):
    job = small_job(settings("few"))
    counts = ranks(1, count_images, job)[0]
    assert counts == [3, 0, 1]


def count_images(job):
    return [result.outcome.parts.images for result in train(build(job, CPU))]


@pytest.mark.slow
def test_a_teacher_sees_the_images_with_its_own_encoder(ranks, settings, tmp_path):
    shape = "model.hidden_size=48 model.vision.hidden_size=16 model.vision.deepstack_layers=[]"
    small_run(settings(), shape, f"train.steps=1 run_dir={tmp_path}/teacher")
    distill = f"objective=distill objective.teacher={tmp_path}/teacher"
    assert_matches_reference(ranks, 4, f"{settings()} {distill} {APART}=2 {pipeline('1f1b')}")


@pytest.mark.slow
def test_bf16_stays_within_its_bounds(ranks, settings):
    job = small_job(settings(), f"precision=bf16 parallel.world_size=4 {TP}=2 {V_ULYSSES}=2")
    report = ranks(4, low_precision.compare_in_low_precision, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())


def events_and_losses(job):
    """Train and evaluate. Return the encoder's passes and sends in order, and the losses."""
    events, forward, send = [], VisionEncoder.forward, Exchange.return_gradients

    def note_forward(encoder, batch, dtype):
        events.append(("encode", sum(batch.lengths), torch.is_grad_enabled()))
        return forward(encoder, batch, dtype)

    def note_gradients(exchange):
        if exchange._gradients is None:
            events.append(("gradients",))
        send(exchange)

    run, losses = build(job, CPU), []
    for stage in run.stepper.model.stages:
        stage.module.register_forward_hook(lambda *_: events.append(("decode",)))
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(VisionEncoder, "forward", note_forward))
        patches.enter_context(mock.patch.object(Exchange, "return_gradients", note_gradients))
        for result in train(run):
            losses.append(result.outcome.totals.loss)
            events.append(("step",))
    in_training = list(events)
    held_out = evaluate(run.stepper, run.loader, run.corpus, None)["eval_loss"]
    size = job.config.train.global_batch_size
    images = run.corpus.train.draw_images(np.arange(job.steps * size), job.config.seed)
    return in_training, [*losses, held_out], sum(image.grid[0] * image.grid[1] for image in images)


def test_each_patch_is_encoded_once_and_no_other(ranks, settings):
    results = ranks(4, events_and_losses, small_job(settings("few"), "parallel.world_size=4"))
    encoded = [event[1] for events, *_ in results for event in events if event[0] == "encode"]
    assert sum(encoded) == results[0][2]
    alone = ranks(1, events_and_losses, small_job(settings("few")))[0]
    assert results[0][1] == pytest.approx(alone[1], rel=1e-5)


def test_a_frozen_encoder_on_its_own_rank_works_a_step_ahead(ranks, settings):
    frozen = f"{settings()} train.freeze=[vision]"
    decoder, encoder = ranks(2, events_and_losses, small_job(frozen, f"{APART}=1"))
    assert [event[0] for event in encoder[0]] == [
        "encode",
        "encode",
        "step",
        "encode",
        "step",
        "step",
    ]
    assert not any(event[2] for event in encoder[0] if event[0] == "encode")
    alone = ranks(1, events_and_losses, small_job(frozen))[0]
    assert decoder[1] == encoder[1] == pytest.approx(alone[1], rel=1e-5)


def test_a_trained_encoder_on_its_own_rank_gets_each_micro_batchs_gradient_early(ranks, settings):
    decoder, _ = ranks(2, events_and_losses, small_job(settings(), f"{APART}=1 train.steps=1"))
    assert [event[0] for event in decoder[0]] == [*["decode", "gradients"] * 4, "step"]


def test_patches_past_the_budget_are_recomputed(ranks, settings):
    limits = "vision_plan.micro_batch_size=1 vision_plan.max_saved_patches=100 train.steps=1"
    events, _, patches = ranks(1, events_and_losses, small_job(settings(), limits))[0]
    forward = events[: events.index(("decode",))]
    saved = sum(count for _, count, has_graph in forward if has_graph)
    again = [event[1] for event in events[len(forward) :] if event[0] == "encode"]
    assert 0 < saved <= 100 and saved + sum(again) == patches


@pytest.mark.parametrize("seed", range(5))
def test_balance_is_near_the_best_assignment(seed):
    costs, loads = np.random.default_rng(seed).integers(10, 160, 8), np.zeros(3, np.int64)
    ranks = balance(costs, loads)
    assert np.bincount(ranks, costs, 3).tolist() == loads.tolist()
    every = np.array(list(itertools.product(range(3), repeat=8)))
    best = np.max([(every == rank) @ costs for rank in range(3)], 0).min()
    assert loads.max() <= 1.05 * best


def test_eight_ranks_are_within_three_percent_of_even(settings):
    job = small_job(settings(), "parallel.world_size=8 train.global_batch_size=32")
    sides = np.random.default_rng(0).integers(4, 17, (96, 2)) * 2
    images = [Image(n // 3, 0, tuple(grid), None) for n, grid in enumerate(sides.tolist())]
    flops = schedule(images, job, streamed=False).flops
    assert flops.max() <= 1.03 * flops.mean()
    config = replace(job.config, vision_plan=replace(job.config.vision_plan, balance=False))
    flops = schedule(images, replace(job, config=config), streamed=False).flops
    assert flops.max() > 1.1 * flops.mean()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{V_TP}=3", "vision_plan.tensor_parallel_size=3 does not divide model.vision.num_att"),
        (f"{V_ULYSSES}=4 parallel.world_size=2", "size=4 does not divide the encoder's ranks, 2"),
        (f"{APART}=2 parallel.world_size=2", "leaves the decoder none"),
        (f"{APART}=1 parallel.world_size=4 {EP}=2", "takes 1 of the 4 ranks"),
        ("vision_plan.world_size=2", "without vision_plan=dist_train"),
        ("model.vision.patch_size=8", "Prepare it with --patch-size 8"),
        ("model.vision.image_token_id=3", "the data's images have the token 260"),
        ("train.freeze=[vision] optimizer.vision_lr=0.1", "it is frozen"),
        ("train.freeze=[vision] vision_plan.max_saved_patches=1", "it is frozen"),
        ("model.num_layers=1", "deepstack_layers has 2 entries"),
        (f"{APART}=1 data=stdlib data.path=null", "the data has no images"),
        ("train.freeze=[*,!vision] data=stdlib data.path=null", "the data has no images"),
    ],
)
def test_refusals(settings, overrides, message):
    with pytest.raises(UserError, match=message):
        small_job(settings(), overrides)


def test_a_node_of_encoder_ranks_shards_over_all_of_it():
    plan = VisionPlanConfig("dist_train", world_size=8, fully_shard_parallel_size="node")
    decoder = plan.decoder_layout(16, 8, Sizes(fsdp="node"))
    assert decoder.fsdp == plan.encoder_layout(decoder).fsdp == 8


def test_a_text_model_refuses_images(corpora):
    with pytest.raises(UserError, match="has no vision encoder"):
        small_job(f"data=tokens data.path={corpora}/many train.seq_length=64")
