"""`train.batch_size_ramp`, against runs at fixed batch sizes and against one process."""

import math
from pathlib import Path

import pytest

from meshmoe.trainer.config.batch_sizes import BatchSizes
from meshmoe.trainer.data.mixture import Position
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.engine.loop import train as steps_of
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.search.choice import Choice
from meshmoe.trainer.planner.search.space import Space
from meshmoe.trainer.run.commands import train, verify_on_rank
from meshmoe.trainer.run.resume import agree_on_start
from meshmoe.trainer.run.state import restore
from meshmoe.trainer.verify.shrink import _fewer_tokens
from tests.helpers import CPU, ROOT, SMALL, column, compose, read_metrics, small_job
from tests.images import image_corpus
from tests.trainer.checkpoint.helpers import (
    assert_same_tensors,
    flip_a_bit,
    killed_before_the_last_save,
    run,
    state,
    step_folder,
)
from tests.trainer.parallel.helpers import EP, PP, TP
from tests.trainer.parallel.test_vision import APART, ENCODER

RAMP = "train.batch_size_ramp=[[2,4],[4,8]] train.global_batch_size=12"
MIXTURE = (
    f"data=mixture data.sources.a.path={ROOT}/LICENSE data.sources.a.weight=2 "
    f"data.sources.b.path={ROOT}/CONTRIBUTING.md"
)
# The skip crosses from one size to the next, after the checkpoint at step 3.
EVERYTHING = f"{RAMP} {MIXTURE} data.skip_steps=[[4,5]]"


def test_the_arithmetic_agrees_with_a_list_of_every_step():
    sizes, each = BatchSizes(7, [(2, 3), (3, 1), (6, 5)]), [3, 3, 1, 5, 5, 5, 7, 7, 7]
    totals = [sum(each[:steps]) for steps in range(10)]
    assert [sizes.at(step) for step in range(1, 10)] == each
    assert list(map(sizes.samples, range(10))) == totals
    for samples in range(totals[-1]):
        assert sizes.steps_within(samples) == sum(total <= samples for total in totals) - 1


def test_a_ramp_learns_what_a_chain_of_runs_at_fixed_sizes_learns():
    rows = run("ramp", RAMP, "schedule=constant schedule.warmup_steps=0")
    chain, parent = [], "null"
    for last, size in ((2, 4), (4, 8), (6, 12)):
        fixed = f"train.steps={last} train.global_batch_size={size} train.micro_batch_size=4"
        start = f"checkpoint.resume_from={parent} schedule=constant schedule.warmup_steps=0"
        chain += run(parent := f"to{last}", fixed, start)
    for key in ("loss", "grad_norm", "tokens"):
        assert column(rows, key) == column(chain, key)
    assert column(rows, "global_batch_size") == [4, 4, 8, 8, 12, 12]
    assert column(rows, "tokens") == [16 * samples for samples in (4, 8, 16, 24, 36, 48)]
    assert_same_tensors(step_folder("ramp", 6), step_folder("to6", 6))


def learning_rates(job):
    live = Run(job, None, None, None, Position())
    samples = job.config.train.batch_sizes.samples
    return {samples(step): live.lr(step) for step in range(1, job.steps + 1)}


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_the_learning_rate_at_a_token_is_that_of_a_run_with_no_ramp(schedule):
    length = f"train.steps=null train.tokens={120 * 16} schedule={schedule} schedule.warmup_steps=3"
    ramped = learning_rates(small_job(RAMP, length))
    fixed = learning_rates(small_job("train.global_batch_size=12", length))
    assert (len(ramped), len(fixed), ramped[4]) == (12, 10, pytest.approx(0.003 * 4 / 36))
    assert all(ramped[samples] == lr for samples, lr in fixed.items() if samples > 12)


def test_an_epoch_counts_the_smaller_batches():
    Path("text.txt").write_text("x" * (16 * 40 + 1))
    data = "data=text data.path=text.txt data.eval_fraction=0 train.steps=null train.epochs=1"
    assert small_job(RAMP, data).steps == 5  # 36 of the 40 samples


def test_a_resume_within_the_ramp_is_bit_for_bit(uninterrupted):
    source, rows = uninterrupted(EVERYTHING)
    assert run(killed_before_the_last_save(source, "run"), EVERYTHING) == rows
    assert_same_tensors(step_folder("run", 6), step_folder(source, 6))
    assert state(step_folder("run", 6))["data"]["train"]["samples"] == 48 + 8 + 12


def resumed_losses(job):
    live = build(job, CPU)
    start = agree_on_start(job, live.corpus)
    live.start = start.position
    restore(live, start.checkpoint, start.state)
    return [result.outcome.totals.loss for result in steps_of(live)]


def branch_job(source, step, *overrides):
    settings = "train.steps=6 router=sigmoid_bias model.moe.router.jitter=0.05"
    start = f"checkpoint.resume_from={step_folder(source, step)}"
    return small_job(settings, start, *overrides)


def test_a_pipeline_goes_on_within_the_ramp_as_one_process_does(uninterrupted, ranks):
    source, rows = uninterrupted(EVERYTHING)
    job = branch_job(source, 3, EVERYTHING, f"{PP}=2 {EP}=2")
    losses = ranks(4, resumed_losses, job)[0]
    assert losses == pytest.approx(column(rows, "loss")[3:], abs=1e-5)


def test_sizes_that_are_behind_a_run_do_not_limit_its_layout(uninterrupted):
    source, _ = uninterrupted(EVERYTHING)
    with pytest.raises(UserError, match="a global batch of 8, with a data-parallel size of 3"):
        branch_job(source, 3, EVERYTHING, "parallel.world_size=3")
    longer = EVERYTHING, "train.steps=7 train.micro_batch_size=6"
    assert branch_job(source, 6, *longer).micro_batches == 2

    # A rollback to step 3 comes back into the ramp.
    killed_before_the_last_save(source, "run")
    run("run", EVERYTHING)
    flip_a_bit(step_folder("run", 6) / "rank-00000.safetensors")
    with pytest.raises(UserError, match="a global batch of 8"):
        run("run", *longer)


def test_only_a_branch_changes_the_ramp_and_it_counts_the_tokens_already_trained(uninterrupted):
    source, _ = uninterrupted(RAMP)
    with pytest.raises(UserError, match=r"train.batch_size_ramp: \[\[2, 4\], \[4, 8\]\] -> \[\]"):
        run(killed_before_the_last_save(source, "run"), RAMP, "train.batch_size_ramp=[]")

    # Step 3 has trained on 16 samples, so 4 steps of 12 fit in 64.
    branch = f"checkpoint.resume_from={step_folder(source, 3)} train.batch_size_ramp=[]"
    settings = RAMP, branch, f"train.steps=null train.tokens={64 * 16}"
    rows = run("branch", *settings)
    assert column(rows, "tokens") == [16 * samples for samples in (28, 40, 52, 64)]
    decay = [(1 + math.cos(math.pi * (n - 12) / (64 - 12))) / 2 for n in (28, 40, 52, 64)]
    assert column(rows, "lr") == pytest.approx([0.003 * (0.1 + 0.9 * one) for one in decay])
    step_folder("branch", 7).rename("lost")
    assert run("branch", *settings) == rows


def test_a_resume_and_a_branch_keep_a_ramp_that_the_command_leaves_out(uninterrupted):
    source, rows = uninterrupted(RAMP)
    killed_before_the_last_save(source, "run")
    branch = compose("checkpoint.resume_from=run").train
    assert (branch.batch_size_ramp, branch.global_batch_size) == ([(2, 4), (4, 8)], 12)
    train(compose("run_dir=run device=cpu precision=fp32 train.log_every=1"))
    assert column(read_metrics("run"), "loss") == column(rows, "loss")


def verified(job):
    return verify_on_rank(job, CPU, 4).passed


OVERLAP = f"{EP}=2 ep_plan.overlap_microbatches=true"
FOUR_LAYERS = f"{PP}=2 model.num_layers=4 parallel.pipeline_schedule"


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{FOUR_LAYERS}=interleaved_1f1b parallel.virtual_pipeline_size=2 {OVERLAP}",
        f"IMAGES {APART}=2 {TP}=2",
    ],
)
def test_verify_compares_the_sizes_of_the_ramp(ranks, overrides, tmp_path):
    if "IMAGES" in overrides:
        image_corpus(tmp_path / "images", rows=100)
    images = f"{ENCODER} data=tokens data.path={tmp_path}/images"
    ramp = "train.batch_size_ramp=[[50,4],[90,8]] train.global_batch_size=12"
    job = small_job(ramp, "parallel.world_size=4", overrides.replace("IMAGES", images))
    assert all(ranks(4, verified, job))


def test_a_job_that_verify_shrinks_keeps_two_sizes():
    job = small_job("train.batch_size_ramp=[[9,16]] train.global_batch_size=64", f"{PP}=2")
    assert _fewer_tokens(job).config.train.batch_sizes == BatchSizes(16 // 2, [(1, 4)])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.batch_size_ramp=[[4,4],[2,8]]", "has step 2 after step 4"),
        ("train.batch_size_ramp=[[4,0]]", "train.batch_size_ramp cannot be"),
        ("train.batch_size_ramp=[[4,32]]", "rises to 32, and train.global_batch_size.* is 24"),
        (f"{RAMP} train.micro_batch_size=6", r"(?s)batch of 4.*to 6 or 12, or .* one of 1, 2, 4"),
        (f"train.batch_size_ramp=[[4,1]] {PP}=2", "1f1b on 2 pipeline ranks needs 2 or more"),
        (f"train.batch_size_ramp=[[4,2]] {OVERLAP}", "overlap_microbatches needs 2 or more"),
    ],
)
def test_a_ramp_that_cannot_run_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        small_job(overrides)


def test_the_planner_offers_only_layouts_that_run_every_size():
    settings = "parallel=auto train.global_batch_size=32"
    ramp = "train.batch_size_ramp=[[100,2]]"
    shapes = []
    for overrides in ("", ramp):
        space = Space(compose(*SMALL, settings, overrides), 4, 4, on_cpu=True)
        chosen = [()]
        for _ in range(Choice._fields.index("micro_batch") + 1):
            chosen = [(*one, option) for one in chosen for option in space.options(one)]
        # The fewest sequences that a step of each layout can have.
        shapes.append({4 // math.prod(c[:4]) * c[4].min_micro_batches * c[5] for c in chosen})
    assert shapes == [{1, 2, 4, 8, 16, 32}, {1, 2}]
