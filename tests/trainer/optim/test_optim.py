"""Learning-rate schedules, weight decay, skipped steps, Muon and loss scaling."""

import pytest
import torch

from meshmoe.trainer.engine.build import build
from meshmoe.trainer.optim.gradients import LossScale, squared_norm
from meshmoe.trainer.optim.schedule import lr_factor
from tests.helpers import CPU, compose, small_job

ROUNDED = "optimizer.state_dtype=int8 optimizer.master_dtype=bf16"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("schedule=cosine", {1: 0.1, 10: 1, 55: 0.55, 100: 0.1}),
        ("schedule.decay_steps=20 schedule.min_lr_ratio=0", {20: 0.5, 30: 0, 100: 0}),
        ("schedule=wsd", {5: 0.5, 80: 1, 85: 0.775, 100: 0.1}),
        ("schedule=wsd schedule.decay_steps=4 schedule.decay_shape=sqrt", {96: 1, 97: 0.55}),
        ("schedule=wsd schedule.decay_steps=500", {10: 1, 55: 0.55, 100: 0.1}),
        ("schedule=constant schedule.warmup_steps=0", {1: 1, 100: 1}),
    ],
)
def test_schedules(overrides, expected):
    schedule = compose(overrides).schedule
    assert {step: lr_factor(schedule, step, 100) for step in expected} == pytest.approx(expected)


def undecayed(job):
    stepper = build(job, CPU).stepper
    shards = stepper.model.shards
    before = [shard.weight.clone() for shard in shards]
    stepper.optimizer.step(0.1, torch.tensor(1.0), torch.tensor(False))  # the gradients are zero
    return {s.name: torch.equal(s.weight, old) for s, old in zip(shards, before, strict=True)}


@pytest.mark.parametrize("kind", ["adamw", "sgd", "muon"])
def test_no_decay_takes_modules_and_parameters(ranks, kind):
    job = small_job(
        f"optimizer={kind} optimizer.weight_decay=0.1 optimizer.no_decay=[layers.0,*.w_in]"
    )
    for name, spared in ranks(1, undecayed, job)[0].items():
        assert spared == (name.startswith("layers.0.") or name.endswith("w_in")), name


def state_after(job, steps):
    """Return the weights and optimizer state. A step of None gets NaN gradients."""
    run = build(job, CPU)
    stepper = run.stepper
    for step in steps:
        tally = stepper.backward(run.batches(step or 1))
        if step is None:
            for shard in stepper.model.shards:
                shard.grad.fill_(torch.nan)
        assert stepper.update(tally, 0.01).wait().skipped == (step is None)
    state = (one.decode() for states in stepper.optimizer.state.values() for one in states.values())
    return [t.tolist() for t in (*(shard.weight for shard in stepper.model.shards), *state)]


@pytest.mark.parametrize(
    "kind",
    [
        "adamw",
        "sgd optimizer.momentum=0.9",
        "muon",
        f"muon {ROUNDED}",
        f"adamw {ROUNDED} kernels.optimizer=torch",
    ],
)
def test_a_skipped_step_leaves_no_trace(ranks, kind):
    job = small_job(f"optimizer={kind}")
    assert ranks(1, state_after, job, [None, 1, None, 2]) == ranks(1, state_after, job, [1, 2])


def distance_from_torch_muon(job):
    stepper = build(job, CPU).stepper
    assert set(stepper.optimizer.state["layers.0.moe.router.weight"]) == {"exp_avg", "exp_avg_sq"}
    shard = next(s for s in stepper.model.shards if s.name.endswith("w_in"))
    start = shard.weight.clone()
    matrices = [matrix.clone().requires_grad_() for matrix in start.flatten(0, 1)]
    theirs = torch.optim.Muon(matrices, lr=0.01, adjust_lr_fn="match_rms_adamw")
    torch.manual_seed(0)
    for _ in range(3):
        shard.grad.normal_().mul_(torch.logspace(-3, 0, 12)[:, None, None, None])
        for matrix, grad in zip(matrices, shard.grad.flatten(0, 1), strict=True):
            matrix.grad = grad.clone()
        theirs.step()
        stepper.optimizer.step(0.01, torch.tensor(1.0), torch.tensor(False))
    expected = torch.stack(matrices).view_as(start).detach()
    return float((shard.weight - expected).norm() / (expected - start).norm())


def test_muon_matches_torch_on_each_expert_in_the_compute_dtype(ranks):
    """`torch.optim.Muon` always iterates in bf16, so an fp32 run differs by bf16's rounding."""
    bf16, fp32 = (
        ranks(1, distance_from_torch_muon, small_job(f"optimizer=muon precision={precision}"))[0]
        for precision in ("bf16", "fp32")
    )
    assert max(bf16, fp32) < 4 * torch.finfo(torch.bfloat16).eps
    assert bf16 != fp32


def test_loss_scale_backs_off_and_grows():
    scale, yes, no = LossScale(CPU, dynamic=True), torch.tensor(True), torch.tensor(False)
    assert scale.update(no, yes)
    for _ in range(999):
        scale.update(yes, no)
    assert scale.value == 2**15
    scale.update(yes, no)
    assert scale.value == 2**16
    assert [bool(scale.update(no, yes)) for _ in range(17)] == [True] * 16 + [False]
    assert scale.value == 1
    assert not LossScale(CPU, dynamic=False).update(no, yes)


def test_norm_of_a_large_tensor_does_not_drift():
    tensor = torch.full((4096, 4096), 0.1)
    assert squared_norm([tensor], CPU).item() == pytest.approx(0.01 * 4096**2, rel=1e-5)
