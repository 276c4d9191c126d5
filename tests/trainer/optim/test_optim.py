import pytest
import torch

from tests.helpers import CPU, compose
from tests.models.helpers import small_model
from trainer.optim.clip import squared_norm
from trainer.optim.loss_scale import LossScale
from trainer.optim.optimizer import build_optimizer
from trainer.optim.schedule import lr_factor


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


def test_no_decay_takes_modules_and_parameters():
    model = small_model()
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    optimizer = build_optimizer(model, compose("optimizer.no_decay=[layers.0,*.w_in]").optimizer)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    for name, weight in model.named_parameters():
        spared = name.startswith("layers.0.") or name.endswith("w_in")
        assert torch.equal(weight, before[name]) == spared, name


def test_loss_scale_backs_off_and_grows():
    scale = LossScale.start(dynamic=True)
    assert scale.back_off()
    for _ in range(999):
        scale.advance()
    assert scale.value == 2**15
    scale.advance()
    assert scale.value == 2**16
    assert not LossScale.start(dynamic=False).back_off()


def test_norm_of_a_large_tensor_does_not_drift():
    tensor = torch.full((4096, 4096), 0.1)
    assert squared_norm([tensor], CPU).item() == pytest.approx(0.01 * 4096**2, rel=1e-5)
