"""A run that is resumed or branched learns what an uninterrupted one does."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp

from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.storage import save_distributed
from meshmoe.trainer.config.batch_sizes import BatchSizes
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.data.mixture import Position
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train as steps_of
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.commands import train
from meshmoe.trainer.run.resume import agree_on_start
from meshmoe.trainer.run.state import capture_state, restore, slices_to_save
from tests.helpers import CPU, NO_TRIAL, SMALL, column, compose, read_metrics, small_job, small_run
from tests.trainer.checkpoint.helpers import (
    SIX,
    assert_same_tensors,
    killed_before_the_last_save,
    run,
    saved,
    state,
    step_folder,
    tensors,
)

EP4 = "parallel=ep4_fsdp"
FIXTURE = Path(__file__).parent / "format_1"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "",
        "precision=bf16",
        "precision=fp16 model.moe.z_loss_weight=30 optimizer=sgd optimizer.momentum=0.9",
        "precision=bf16 parallel=ep2_fsdp optimizer=muon train.micro_batch_size=6",
        EP4,
        pytest.param(f"device=cuda parallel.world_size=1 {NO_TRIAL}", marks=pytest.mark.gpu),
    ],
)
def test_the_same_layout_resumes_bit_for_bit(uninterrupted, settings):
    source, rows = uninterrupted(settings)
    resumed = run(killed_before_the_last_save(source, "run"), settings)
    assert column(resumed, "step") == [1, 2, 3, 4, 5, 6]
    if "cuda" in settings:  # its attention accumulates gradients in no fixed order
        assert column(resumed, "loss") == pytest.approx(column(rows, "loss"), abs=1e-5)
        return
    assert resumed == rows
    assert_same_tensors(step_folder("run", 6), step_folder(source, 6))
    ours, theirs = (state(step_folder(one, 6)) | {"config": None} for one in ("run", source))
    assert ours == theirs
    if "fp16" in settings:
        assert rows[2]["loss_scale"] < 2**16 and 0 < ours["optimizer_updates"] < 6
    undone = Path("run/metrics.undone.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in undone] == [4, 5, 6]


@pytest.mark.parametrize(
    "layout",
    [
        "parallel=ep2_fsdp ep_plan=mc2 train.micro_batch_size=4",
        "parallel=hsdp",
        "ep_plan.backend=reference",
    ],
)
def test_another_layout_resumes_within_1e_5(uninterrupted, layout, capfd):
    source, rows = uninterrupted(EP4)
    resumed = run(killed_before_the_last_save(source, "run"), layout)
    assert column(resumed, "loss") == pytest.approx(column(rows, "loss"), abs=1e-5)
    assert column(resumed, "tokens") == column(rows, "tokens")
    assert "warning" not in Path("run/train.log").read_text()


# Tensor 2 pads this vocabulary to 384 rows, and one process to 320.
PADDED_AND_TIED = "model.vocab_size=301 model.tie_embeddings=true"


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    ["parallel=ulysses2_ep2_fsdp", "", "parallel=tp2_etp2_fsdp parallel.tensor_parallel_size=4"],
)
def test_a_tensor_and_pipeline_checkpoint_resumes_on_other_axes(uninterrupted, layout):
    source, rows = uninterrupted(f"parallel=pp2_tp2_fsdp {PADDED_AND_TIED}")
    resumed = run(killed_before_the_last_save(source, "run"), layout, PADDED_AND_TIED)
    for key in ("loss", "eval_loss"):
        assert column(resumed, key) == pytest.approx(column(rows, key), abs=1e-5)
    assert "resumes  after step 3" in Path("run/train.log").read_text()
    theirs, ours = (tensors(step_folder(one, 6)) for one in (source, "run"))
    assert {name: t.shape for name, t in theirs.items()} == {n: t.shape for n, t in ours.items()}
    assert [n for n, t in theirs.items() if len(t) == 301 and "optimizer" not in n] == [
        "model/embed.weight"
    ]


def test_each_rank_writes_its_shards_and_torch_can_read_them(uninterrupted):
    folder = step_folder(uninterrupted(EP4)[0], 6)
    sizes, unsharded = (
        [file.stat().st_size for file in folder.glob("*.safetensors")],
        tensors(folder),
    )
    assert len(sizes) == 4 and max(sizes) < 0.3 * sum(t.nbytes for t in unsharded.values())
    loaded = {name: torch.zeros_like(tensor) for name, tensor in unsharded.items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    torch.testing.assert_close(loaded, unsharded, rtol=0, atol=0)


def expert_tensors(live):
    for shard in live.stepper.model.shards:
        if "expert" in shard.spec.axes:
            states = live.stepper.optimizer.state[shard.name].values()
            local = shard.weight, *(one.values for one in states)
            numbers = shard.offsets[0] + torch.arange(len(shard.weight))
            for kind, tensor in enumerate(local):
                yield tensor, (100 * kind + numbers).view(-1, *[1] * (tensor.ndim - 1))


def save_numbered_experts(job, folder):
    live = build(job, CPU)
    result = next(steps_of(live))
    for tensor, numbers in expert_tensors(live):
        tensor.copy_(numbers)
    record = capture_state(live, result, None, 0, "id")
    save_distributed(folder, slices_to_save(live), record, dist.group.WORLD, {})


def experts_are_in_place(job, folder):
    live, checkpoint = build(job, CPU), Checkpoint.open(folder)
    restore(live, checkpoint, checkpoint.state)
    return [bool((tensor == numbers).all()) for tensor, numbers in expert_tensors(live)]


@pytest.mark.slow
def test_expert_indices_are_global(ranks, tmp_path):
    ranks(2, save_numbered_experts, small_job("parallel=ep2_fsdp"), tmp_path)
    stored = tensors(tmp_path)["optimizer/layers.1.moe.experts.w_out/exp_avg_sq"]
    assert stored[:, 0, 0].tolist() == list(range(200, 212))
    for size, layout in ((1, ""), (4, EP4), (4, "parallel=ep2_fsdp parallel.world_size=4")):
        assert (
            ranks(size, experts_are_in_place, small_job(layout), tmp_path) == [[True] * 12] * size
        )


def first_tokens(job):
    live = build(job, CPU)
    live = replace(live, start=agree_on_start(job, live.corpus).position)
    steps = range(live.start.step + 1, job.steps + 1)
    return [token for n in steps for b in live.batches(n) for token in b.tokens[:, 0].tolist()]


@pytest.fixture
def numbered(monkeypatch):
    """Overrides for data in which every token of sample i is i, and a list of the samples read."""
    np.save("ids.npy", np.append(np.arange(240).repeat(16), 0))
    seen, training = [], Loader.training

    def recording(*args):
        batches = training(*args)
        seen.extend(batches[0].tokens[:, 0].tolist())
        return batches

    monkeypatch.setattr(Loader, "training", recording)
    return f"data=tokens data.path={Path('ids.npy').absolute()} data.eval_fraction=0", seen


def test_no_sample_is_skipped_or_repeated_at_another_data_size(ranks, numbered, tmp_path):
    data, seen = numbered
    small_run(data, "run_dir=run train.steps=4")
    later = f"checkpoint.resume_from={tmp_path}/run parallel.world_size=4 train.steps=8"
    later += " train.global_batch_size=36"
    rest = [token for local in ranks(4, first_tokens, small_job(data, later)) for token in local]
    assert sorted(seen + rest) == list(range(240))


def test_skip_steps_skips_each_batch_once(numbered):
    data, seen = numbered
    settings = data, "run_dir=run data.shuffle=false data.skip_steps=[[2,4],[4,4]]"
    small_run(*settings, "train.steps=2")
    small_run(*settings, "train.steps=5")
    assert [sample // 24 + 1 for sample in seen[::24]] == [1, 5, 6, 8, 9]


def test_a_new_range_around_the_checkpoint_skips_what_is_left_of_it():
    sizes = BatchSizes(10)
    position = Position(4, 40).skipping([(1, 2), (3, 7), (9, 9)], [[9, 9]], sizes)
    assert [position.first_sample(step, sizes) for step in (5, 8, 9)] == [70, 100, 120]


@pytest.mark.parametrize("step", [2, 3, 5, 9])
@pytest.mark.parametrize(("sizes", "first"), [(BatchSizes(1), 17), (BatchSizes(3, [(5, 1)]), 35)])
def test_an_extended_skip_range_matches_a_run_planned_with_it(step, sizes, first):
    samples = Position(skips=[(3, 4)]).samples_after(step, sizes)
    resumed = Position(step, samples).skipping([(3, 8)], [[3, 4]], sizes)
    planned = Position(skips=[(3, 8)])
    assert resumed.first_sample(12, sizes) == planned.first_sample(12, sizes) == first


def test_moved_data_is_the_same_and_a_branch_reads_other_data_from_its_start(numbered, capsys):
    data, seen = numbered
    small_run(data, "run_dir=run data.shuffle=false train.steps=1")
    Path("ids.npy").rename("moved.npy")
    small_run(data, "run_dir=run data.shuffle=false train.steps=2 data.path=moved.npy")
    assert "warning" not in capsys.readouterr().out
    np.save("moved.npy", np.load("moved.npy")[16:])
    other = data, "data.shuffle=false train.steps=3 data.path=moved.npy"
    with pytest.raises(UserError, match=r"moved\.npy is not the data that the run has read"):
        small_run(*other, "run_dir=run")
    small_run(*other, "checkpoint.resume_from=run")
    assert "the data is not what the checkpoint read" in capsys.readouterr().out
    assert seen[::24] == [0, 24, 1]


@pytest.mark.slow
def test_a_branched_decay_matches_a_run_planned_with_that_decay(uninterrupted, capsys):
    trunk, _ = uninterrupted("schedule=constant")
    decay = "schedule=wsd schedule.decay_steps=4 train.steps=7"
    planned = run("planned", decay)
    shutil.copytree(step_folder(trunk, 3), "source")
    branch = run("branch", decay, "checkpoint.resume_from=source")
    assert branch == planned[3:]
    assert_same_tensors(step_folder("branch", 7), step_folder("planned", 7))
    assert 'schedule.kind: "constant" -> "wsd"' in capsys.readouterr().out
    assert state(step_folder("branch", 7))["wandb_id"] != state(step_folder(trunk, 3))["wandb_id"]
    # Once it has a checkpoint of its own, the source may be gone.
    shutil.rmtree(step_folder("branch", 7))
    shutil.rmtree("source")
    assert run("branch", decay, "checkpoint.resume_from=source") == branch
    assert "resume_from is passed over" in capsys.readouterr().out
    with pytest.raises(UserError, match="is at step 6, and the run ends at step 6"):
        run("late", f"checkpoint.resume_from={trunk}")


def test_init_from_takes_the_weights_only(uninterrupted):
    source, _ = uninterrupted()
    frozen = "optimizer.lr=0 model.moe.router.bias_update_rate=1e-30 train.steps=1"
    assert column(run("run", frozen, f"checkpoint.init_from={source}"), "step") == [0, 1]
    ours, theirs = tensors(step_folder("run", 1)), tensors(step_folder(source, 6))
    for name in (name for name in theirs if name.startswith("model/")):
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=1e-29)
    record = state(step_folder("run", 1))
    assert (record["optimizer_updates"], record["data"]["train"]["samples"]) == (1, 24)
    # After one step from zero, Adam's moments are 0.1 g and 0.05 g squared.
    first, second = (ours[f"optimizer/head.weight/{key}"] for key in ("exp_avg", "exp_avg_sq"))
    torch.testing.assert_close((first / 0.1) ** 2, second / 0.05, rtol=1e-5, atol=1e-20)


@pytest.mark.parametrize("key", ["run_dir", "checkpoint.resume_from", "checkpoint.init_from"])
def test_another_shape_is_refused_with_the_keys_that_differ(uninterrupted, key):
    killed_before_the_last_save(uninterrupted()[0], "run")
    with pytest.raises(UserError) as refusal:
        run("new", f"{key}=run model.num_layers=3 model.moe.num_experts=6 optimizer.lr=1")
    assert str(refusal.value).splitlines()[1:-1] == [
        "  model.num_layers: 2 -> 3",
        "  model.moe.num_experts: 12 -> 6",
    ]
    assert len(read_metrics("run")) == 6 and not Path("new").exists()


def test_a_branchs_changes_are_listed(uninterrupted, capsys):
    killed_before_the_last_save(uninterrupted()[0], "run")
    changes = (
        "optimizer=muon model.moe.top_k=1 model.moe.capacity_factor=2 train.micro_batch_size=12"
    )
    assert len(run("new", changes, "checkpoint.resume_from=run seed=1")) == 3
    shown = capsys.readouterr().out
    for line in (
        'optimizer.kind: "adamw" -> "muon"',
        "model.moe.top_k: 2 -> 1",
        "the optimizer's state is reset",
        "this epoch repeats some",
        "another layout changes what is learnt:\n  train.micro_batch_size: 24 -> 12",
    ):
        assert line in shown
    assert state(step_folder("new", 6))["optimizer_updates"] == 3


def test_a_finished_run_says_so_and_more_steps_extend_it(uninterrupted, capsys):
    source, rows = uninterrupted()
    shutil.copytree(source, "run")
    files = {path: path.read_bytes() for path in Path("run").rglob("[!.]*.*")}
    config = compose(*SMALL, SIX, "run_dir=run")
    assert train(config) == rows[-1]["eval_loss"]
    assert "is finished, at step 6" in capsys.readouterr().out
    assert files == {path: path.read_bytes() for path in Path("run").rglob("[!.]*.*")}
    assert column(run("run", "train.steps=8"), "step") == list(range(1, 9))
    assert saved("run") == ["step-000003", "step-000006", "step-000008"]


def test_a_run_killed_before_its_first_save_starts_over_under_its_id(uninterrupted):
    source, rows = uninterrupted()
    shutil.copytree(source, "run", ignore=shutil.ignore_patterns("checkpoints"))
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "tok')
    assert run("run") == rows
    assert state(step_folder("run", 6))["wandb_id"] == state(step_folder(source, 6))["wandb_id"]


def test_format_1_resumes():
    """Never write this fixture again: it stands for every checkpoint that users hold."""
    expected = json.loads((FIXTURE / "expected.json").read_text())
    shutil.copytree(FIXTURE / "step-000002", step_folder("run", 2))
    shutil.copy(FIXTURE / "corpus.txt", "corpus.txt")
    train(compose(*expected["overrides"], "run_dir=run"))
    assert column(read_metrics("run"), "loss") == pytest.approx(expected["losses"], abs=1e-5)
    assert "warning" not in Path("run/train.log").read_text()
