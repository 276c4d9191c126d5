"""Stochastic rounding, the 8-bit format, and the kernels that apply them."""

import itertools

import pytest
import torch

from meshmoe.trainer.checks.cases.optimizer import RoundedUpdateCase
from meshmoe.trainer.checks.check import KernelCheck
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.optim.kernels import c
from meshmoe.trainer.optim.kernels.update import Chunk, Update, load_kernel
from meshmoe.trainer.optim.rounding import GlobalIndex, noise
from meshmoe.trainer.optim.state import zero_state
from meshmoe.trainer.parallel.fsdp import halves
from tests.helpers import CPU, small_job

KERNELS = ["torch", "c"]
STATES = ["exp_avg", "exp_avg_sq"]


def state(name, shape, dtype):
    return zero_state(name, shape, shape, OptimizerConfig(state_dtype=dtype), CPU)


def wide_values(name, *shape):
    """Span eight orders of magnitude within a block, and thirty between blocks."""
    torch.manual_seed(0)
    x = (
        torch.randn(shape)
        * 10 ** (-4 * torch.rand(shape))
        * torch.logspace(-18, 3, shape[0])[:, None]
    )
    x[1], x[2, ::2] = 0, 0
    return x.square() if name == "exp_avg_sq" else x


def run_steps(kernel, rule, weight, states, grads, lr, betas=(0.9, 0.95)):
    flat, index = [one.span(0, weight.numel()) for one in states], GlobalIndex(0, 1 << 20, 0)
    for step, grad in enumerate(grads, 1):
        scalars = torch.tensor(1.0), torch.tensor(0.0), torch.tensor(float(step))
        chunk = Chunk(weight.view(-1), grad.view(-1), flat, [5, 6, 7][: 1 + len(flat)], index, 0)
        load_kernel(kernel)(Update.of(rule, lr, 0.0, scalars, betas, 1e-8), chunk)


@pytest.mark.parametrize("kernel", KERNELS)
def test_updates_below_the_resolution_of_bf16_add_up(kernel):
    weight, grad = torch.ones(4096, dtype=torch.bfloat16), torch.ones(4096, dtype=torch.bfloat16)
    assert (weight - 2e-4 == weight).all()  # rounding to the nearest would lose each of them
    run_steps(kernel, "sgd", weight, [], [grad] * 500, lr=2e-4)
    assert weight.float().mean() == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize(("kernel", "dtype"), [("c", "bf16"), ("c", "int8")])
def test_a_second_moment_decays_by_less_than_its_resolution(kernel, dtype):
    states = [state(name, (256, 16), dtype) for name in STATES]
    states[1].load(start := torch.rand(256, 16) + 0.5)
    zeros = torch.zeros(256, 16)
    run_steps(kernel, "adamw", zeros.clone(), states, [zeros] * 700, 0.0, (0.9, 0.999))
    assert (states[1].decode() / start).mean() == pytest.approx(0.999**700, rel=0.02)


@pytest.mark.parametrize(("dtype", "name"), [*itertools.product(["bf16", "int8"], STATES)])
def test_rounding_is_unbiased(dtype, name):
    torch.manual_seed(0)
    x = (torch.rand(16) + 0.01) ** 2 * (1 if name == "exp_avg_sq" else torch.randn(16).sign())
    repeated, indices = x.repeat(20_000), torch.arange(16 * 20_000)
    rounded = state(name, (1, 16), dtype).encoded(repeated, noise(3, torch.tensor(1), indices))
    errors = (rounded.decode() - repeated).view(-1, 16).double()
    assert (errors.std(0) > 0).all()
    assert (errors.mean(0).abs() < 4 * errors.std(0) / 20_000**0.5).all()


@pytest.mark.parametrize("name", STATES)
def test_8_bits_keep_zeros_and_signs_and_a_second_load_changes_nothing(name):
    x, first, second = wide_values(name, 64, 48), *(state(name, (64, 48), "int8") for _ in "ab")
    first.load(x)
    decoded = first.decode()
    largest = x.view(-1, 16).abs().amax(1, keepdim=True).clamp(min=2.0**-90)
    assert ((decoded - x).view(-1, 16).abs() <= 0.012 * largest).all()
    assert (decoded[x == 0] == 0).all() and (decoded * x.sign() >= 0).all()
    assert name == "exp_avg" or (decoded[x > 0] > 0).all()  # the update divides by it
    second.load(decoded)
    assert all(map(torch.equal, first.tensors, second.tensors))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("rule", ["adamw", "sgd"])
def test_a_kernel_in_fp32_is_torchs_optimizer(kernel, rule):
    torch.manual_seed(0)
    weight, grads = torch.randn(5, 301), list(torch.randn(4, 5, 301))
    theirs = weight.clone().requires_grad_()
    optimizer = torch.optim.SGD([theirs], lr=0.1, momentum=0.9)
    if rule == "adamw":
        optimizer = torch.optim.AdamW([theirs], lr=0.1, betas=(0.9, 0.95), weight_decay=0)
    for theirs.grad in grads:
        optimizer.step()
    states = [state(name, weight.shape, "fp32") for name in STATES[: 1 + (rule == "adamw")]]
    run_steps(kernel, rule, weight, states, grads, 0.1)
    torch.testing.assert_close(weight, theirs.detach(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("rule", ["adamw", "sgd", "nesterov"])
@pytest.mark.parametrize(("dtype", "master"), [("bf16", "fp32"), ("int8", "bf16")])
def test_the_c_kernel_rounds_as_the_reference_does(rule, dtype, master):
    result = KernelCheck(RoundedUpdateCase(rule, 700, 48, dtype, master), "c", "fp32", False)(CPU)
    assert result.passed and result.error < 1e-4, result


def test_the_check_of_a_kernel_finds_noise_that_follows_local_indices(monkeypatch):
    update = c.update
    local = GlobalIndex(0, 1 << 20, 0)
    monkeypatch.setattr(
        c, "update", lambda step, chunk: update(step, chunk._replace(indices=local))
    )
    case = RoundedUpdateCase("adamw", 64, 48, "bf16", "fp32")
    assert "other rounding noise" in KernelCheck(case, "c", "fp32", False)(CPU).message


def test_without_a_c_compiler_the_update_runs_in_torch(monkeypatch):
    assert small_job("optimizer.state_dtype=int8").config.kernels.optimizer == "c"
    monkeypatch.setattr(c, "_function", c._function.__wrapped__)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert small_job("optimizer.state_dtype=int8").config.kernels.optimizer == "torch"
    with pytest.raises(Exception, match=r"kernels\.optimizer=c cannot be built .*no-such-compiler"):
        small_job("optimizer.state_dtype=int8 kernels.optimizer=c")


def test_a_master_is_its_bf16_weight_and_its_low_half():
    lows = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = (torch.arange(-(1 << 15), 1 << 15)[:, None] << 16 | lows).int()
    master = bits[bits.view(torch.float32).isfinite()][1:].view(torch.float32)  # an odd count
    before = master.clone()
    halves.separate(master)
    is_tie = before.view(torch.int32) & 0xFFFF == 0x8000
    assert torch.equal(halves.upper_half_of(master)[~is_tie], before.bfloat16()[~is_tie])
    halves.interleave(master)
    assert torch.equal(master.view(torch.int32), before.view(torch.int32))
