"""Low-precision and offloaded optimizer state in runs: layouts, checkpoints and memory."""

from unittest import mock

import pytest
import torch

from benchmarks.optimizer_state import bytes_per_parameter
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.optim import offload, shard_state
from meshmoe.trainer.optim.rounding import GlobalIndex
from meshmoe.trainer.planner.probe.tracer import Tracer
from meshmoe.trainer.run.state import restore, slices_to_save
from meshmoe.trainer.verify.compare import compare
from meshmoe.trainer.verify.low_precision import compare_in_low_precision
from tests.helpers import CPU, SMALL, compose, small_job
from tests.images import image_corpus
from tests.trainer.checkpoint import helpers as saved
from tests.trainer.checkpoint.test_command import checkpoint
from tests.trainer.parallel.helpers import EP, ETP, PP, TP
from tests.trainer.parallel.test_vision import ENCODER, V_TP

INT8, BF16 = "optimizer.state_dtype=int8", "optimizer.state_dtype=bf16"
MASTER, REUSE = "optimizer.master_dtype=bf16", "precision=bf16 optimizer.reuse_fp32_param=true"
WIDE = "model.hidden_size=64 model.moe.ffn_hidden_size=32 model.vocab_size=301"


def after_given_gradients(job):
    """Return each weight and state, in its global shape, with NaN where another rank has it."""
    stepper = build(job, CPU).stepper
    for step in range(3):
        for shard in stepper.model.shards:
            random = torch.Generator().manual_seed(step + len(shard.name))
            shard.zero_grad()
            shard.grad.copy_(shard.slice_of(torch.randn(shard.shape, generator=random).bfloat16()))
        stepper.optimizer.step(0.01, torch.tensor(2.0), torch.tensor(False))
    found = {}
    for shard in stepper.model.shards:
        states = stepper.optimizer.state[shard.name]
        for role, values in {
            "": shard.weight,
            **{k: s.decode() for k, s in states.items()},
        }.items():
            found[shard.name, role] = torch.full(shard.shape, torch.nan)
            shard.slice_of(found[shard.name, role]).copy_(values)
    return {key: tensor.numpy() for key, tensor in found.items()}


@pytest.mark.parametrize(
    ("settings", "size", "layout"),
    [
        (f"{INT8} {MASTER}", 4, f"{TP}=2 {ETP}=2"),
        (f"{BF16} {MASTER}", 4, f"{PP}=2 {EP}=2 optimizer.cpu_offload=0.5"),
        (f"optimizer=sgd optimizer.momentum=0.9 {INT8}", 3, "kernels.optimizer=torch"),
        ("", 2, "optimizer.cpu_offload=1"),
    ],
)
def test_any_layout_makes_the_same_update_bit_for_bit(ranks, settings, size, layout):
    (expected,) = ranks(1, after_given_gradients, small_job(WIDE, settings))
    job = small_job(WIDE, settings, f"parallel.world_size={size}", layout)
    by_rank = ranks(size, after_given_gradients, job)
    for key, values in expected.items():
        held = torch.stack([torch.from_numpy(one[key]) for one in by_rank if key in one])
        assert (~held.isnan()).any(0).all(), key
        assert (held.isnan() | (held == torch.from_numpy(values))).all(), key


def in_small_chunks(job):
    with (
        mock.patch.object(shard_state, "OFFLOAD_BYTES", 3000),
        mock.patch.object(offload, "OFFLOAD_BYTES", 3000),
    ):
        return after_given_gradients(job)


@pytest.mark.parametrize("settings", ["optimizer=muon", f"optimizer=muon {INT8} {MASTER}"])
def test_offload_in_chunks_changes_no_bit(ranks, settings):
    (expected,) = ranks(1, after_given_gradients, small_job(settings))
    (actual,) = ranks(1, in_small_chunks, small_job(settings, "optimizer.cpu_offload=0.9"))
    assert all((actual[key] == values).all() for key, values in expected.items())


def test_offload_takes_about_the_fraction():
    sizes = {str(n): 100.0 if n < 8 else 7.0 for n in range(30)}
    for fraction in (0, 0.25, 0.6, 1):
        chosen = sum(sizes[name] for name in offload.choose_offloaded(sizes, fraction))
        assert 0 <= fraction * sum(sizes.values()) - chosen < 7


def with_local_noise(job, device):
    with mock.patch.object(GlobalIndex, "of", lambda *_: GlobalIndex(0, 1 << 30, 0)):
        return compare(job, device)


def test_verify_finds_noise_that_follows_the_shards(ranks):
    job = small_job(WIDE, BF16, "parallel.world_size=2 model.hidden_size=256 model.head_dim=16")
    assert ranks(2, compare, job, CPU)[0].passed
    assert not ranks(2, with_local_noise, job, CPU)[0].worst("exp_avg").within_bound


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        f"precision=bf16 optimizer=muon {INT8} {MASTER} {TP}=2 {EP}=2 optimizer.cpu_offload=0.5",
        f"{BF16} {MASTER} {PP}=2 model.tie_embeddings=true parallel.pipeline_schedule=zero_bubble",
        f"{REUSE} {INT8} parallel=zero1 {PP}=2 parallel.pipeline_schedule=zbv model.num_layers=4",
        f"{REUSE} parallel=zero1 {EP}=4 train.micro_batch_size=2 fsdp_plan=sublayers",
    ],
)
def test_verify_passes(ranks, settings):
    job = small_job(WIDE, "parallel.world_size=4", settings)
    report = ranks(4, compare_in_low_precision, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [f"{V_TP}=2 {BF16} {MASTER} model.fc_type=fp8", f"{REUSE} {INT8}"]
)
def test_verify_passes_with_a_vision_encoder(ranks, tmp_path, settings):
    data = f"data=tokens data.path={image_corpus(tmp_path / 'images')} train.global_batch_size=4"
    job = small_job(ENCODER, data, "parallel.world_size=2 train.steps=2", settings)
    report = ranks(2, compare_in_low_precision, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())


def masters_and_bytes(job):
    """Return whether the passes left the masters unchanged, and a parameter's bytes among them."""
    with Tracer().watching() as tracer:
        run = build(job, CPU)
        model, held = run.stepper.model, []
        before = [shard.weight.clone() for shard in model.shards]
        model.stages[0].module.register_forward_pre_hook(lambda *_: held.append(tracer.held))
        run.stepper.backward(run.batches(1))
    assert any((one != one.bfloat16()).any() for one in before)
    same = all(map(torch.equal, (shard.weight for shard in model.shards), before))
    return same, held[-1] / sum(shard.weight.numel() for shard in model.shards)


@pytest.mark.parametrize(("size", "layout"), [(1, "fsdp"), (2, "ddp"), (3, "zero1")])
def test_reuse_keeps_the_master_exact_and_saves_two_bytes(ranks, size, layout):
    common = f"parallel={layout} parallel.world_size={size}", WIDE
    common += ("train.global_batch_size=12 train.micro_batch_size=1 model.tie_embeddings=true",)
    _, without = ranks(size, masters_and_bytes, small_job(*common, "precision=bf16"))[0]
    results = ranks(size, masters_and_bytes, small_job(*common, REUSE))
    assert all(same for same, _ in results)
    assert without - results[0][1] == pytest.approx(2, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "most"),
    [(BF16, 12.1), (INT8, 10.3), (f"{MASTER} {BF16}", 8.1), (f"{MASTER} {INT8}", 6.3)],
)
def test_the_bytes_of_a_parameter(ranks, settings, most):
    model = "model.hidden_size=128 model.moe.ffn_hidden_size=128 train.global_batch_size=2"
    job = small_job("parallel.world_size=2 precision=bf16", model, settings)
    held, added = ranks(2, bytes_per_parameter, job, CPU)[0]
    assert most - 0.15 < held <= most and added < 2  # an fp32 copy of one state would add 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        f"{INT8} {MASTER} optimizer=muon parallel=ep2_fsdp",
        f"{BF16} {REUSE} parallel=zero1 optimizer.cpu_offload=0.5 checkpoint.background=false",
    ],
)
def test_a_resume_is_bit_for_bit(settings):
    rows = saved.run("whole", settings)
    assert saved.run(saved.killed_before_the_last_save("whole", "resumed"), settings) == rows
    saved.assert_same_tensors(*(saved.step_folder(name, 6) for name in ("whole", "resumed")))


def restored(job, folder):
    run, source = build(job, CPU), Checkpoint.open(folder)
    restore(run, source, source.state)
    return {
        n: (one.offsets, one.values().float().numpy()) for n, one in slices_to_save(run).items()
    }


@pytest.mark.slow
def test_a_checkpoint_moves_between_layouts_and_dtypes_and_splits_and_merges(ranks, tmp_path):
    saved.run("run", WIDE, INT8, MASTER)
    checkpoint("split run shards --zero 2 --ep 3")
    checkpoint("merge shards merged")
    expected = saved.tensors(saved.step_folder("run", 6))
    for settings, tolerance in (f"{INT8} {MASTER}", 0), ("", 0), (BF16, 2**-8):
        job = small_job(saved.SIX, WIDE, f"parallel.world_size=4 {TP}=2 {ETP}=2", settings)
        for slices in ranks(4, restored, job, tmp_path / "merged"):
            for name, (offsets, values) in slices.items():
                region = tuple(slice(a, a + n) for a, n in zip(offsets, values.shape, strict=True))
                actual = torch.from_numpy(values)
                torch.testing.assert_close(actual, expected[name][region], rtol=tolerance, atol=0)
    fp32 = saved.run("fp32", WIDE)[-1]
    saved.killed_before_the_last_save("fp32", "continued")
    assert saved.run("continued", WIDE, INT8)[-1]["loss"] == pytest.approx(fp32["loss"], abs=2e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"{INT8} {ETP}=2", "blocks of 16 columns.* 8 of the 16 of layers.0.moe.experts.w_out"),
        (f"{REUSE} parallel.world_size=2", "no effect, as this layout keeps no bf16 copy"),
        ("optimizer.reuse_fp32_param=true", "no effect, as the run computes in fp32"),
        (f"{REUSE} {MASTER}", "keeps no fp32 master"),
        (f"optimizer=sgd {INT8}", "has no state"),
        ("optimizer.cpu_offload=0.5 fsdp_plan.cpu_offload=true", "nothing to move"),
        (f"{MASTER} train.global_batch_size=129 train.micro_batch_size=1", "128 micro-batches at"),
        ("kernels.optimizer=c", "no effect while"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UserError, match=message):
        small_job(settings)


@pytest.mark.slow
def test_a_resume_keeps_the_rounding_and_a_fine_tune_does_not():
    saved.run("run", INT8, MASTER, "model.fc_type=fp8 model.fp8.recipe=blockwise train.steps=1")

    def rounding(*overrides):
        config = compose(*SMALL, *overrides)
        model, optimizer = config.model, config.optimizer
        return optimizer.state_dtype, optimizer.master_dtype, model.fc_type, model.fp8.recipe

    for start in ("run_dir=run", "checkpoint.resume_from=run"):
        assert rounding(start) == ("int8", "bf16", "fp8", "blockwise")
        assert rounding(start, BF16, "model.fc_type=torch") == ("bf16", "bf16", "torch", "rowwise")
    assert rounding("checkpoint.init_from=run") == ("fp32", "fp32", "torch", "rowwise")
