"""The fused router against the torch one, which tests/models compares with transformers."""

import pytest
import torch

pytest.importorskip("triton")

from meshmoe.models.config import KernelsConfig
from meshmoe.models.context import PassContext
from meshmoe.models.moe.router import Router
from tests.models.helpers import small_config
from tests.triton.helpers import assert_close

STRONG = {"balance_loss_weight": 0.7, "z_loss_weight": 0.3}
DEEPSEEK = {"score": "sigmoid", "num_groups": 4, "top_groups": 2, "bias": True, "scale": 2.5}
CASES = {
    "softmax": ({}, {}),
    "top 1, not renormalised": ({"top_k": 1}, {}),
    "every expert": ({"top_k": 6}, {"renormalize": False}),
    "several tiles": ({"num_experts": 130, "top_k": 7}, {}),
    "sigmoid, not renormalised": ({}, {"score": "sigmoid", "renormalize": False}),
    "groups by their best two": ({"num_experts": 12, "top_k": 3}, DEEPSEEK),
    "groups by their best": ({"num_experts": 12}, DEEPSEEK | {"group_score": "max"}),
    "groups of one": ({"num_experts": 4}, DEEPSEEK),
    "counts over the micro-batch": ({"lbl_process_group": "none"}, {}),
    "forced balance": ({}, {"force_balance": True}),
}


def routed(device, kernel, moe, router, forced=None, poison=False, level=0):
    torch.manual_seed(0)
    module = Router(small_config(STRONG | moe, router), layer=0).to(device)
    module.kernels = KernelsConfig(router=kernel)
    module.weight.data.copy_(torch.randn(module.weight.shape) / 4)
    if module.bias is not None:
        module.bias.copy_(torch.randn(module.bias.shape) / 4)
    x = torch.randn(3, 19, 32).to(device)
    if level:  # all logits move by it
        x[..., 0], module.weight.data[:, 0] = 1, level
    if poison:
        x[0, 0] = torch.nan
    token_mask = torch.arange(19, device=device) < torch.tensor([[19], [11], [0]], device=device)
    context = PassContext(
        torch.arange(19, device=device)[None],
        token_mask,
        torch.arange(3, device=device),
        training=True,
        aux_loss_scale=torch.tensor(0.4, device=device),
        forced_choices=None if forced is None else {0: forced},
    )
    ids, weights = module(x.requires_grad_(), context)
    weights.backward(torch.randn(weights.shape).to(device))
    report = context.reports[0]
    sums = {name: getattr(report, name) for name in ("balance_loss", "z_loss", "entropy")}
    values = {"weights": weights.detach(), "x": x.grad, "weight": module.weight.grad}
    return ids, report, values | sums


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_equals_the_torch_router(device, case):
    (ids, report, actual), (wanted, reference, expected) = (
        routed(device, kernel, *case) for kernel in ("triton", "torch")
    )
    assert torch.equal(ids, wanted) and torch.equal(report.counts, reference.counts)
    assert report.dropped == 0 and report.replay_gap is None
    assert_close(actual, expected, torch.float32)


def test_forced_choices_are_followed_and_their_gap_is_reported(device):
    forced = torch.tensor([4, 1], device=device).expand(3, 19, 2)
    (ids, report, actual), (_, reference, expected) = (
        routed(device, kernel, {}, {}, forced) for kernel in ("triton", "torch")
    )
    assert torch.equal(ids, forced) and report.replay_gap == reference.replay_gap > 0
    assert_close(actual, expected, torch.float32)


@pytest.mark.parametrize("case", ["softmax", "groups by their best two"])
def test_nan_gives_valid_distinct_experts_and_a_loss_that_shows_it(device, case):
    ids, report, _ = routed(device, "triton", *CASES[case], poison=True)
    first = ids[0, 0].tolist()
    assert len(set(first)) == len(first) and 0 <= min(first) <= max(first) < len(report.counts)
    assert report.z_loss.isnan()


def test_sigmoid_scores_are_normalised_where_they_all_but_vanish(device):
    case = {"z_loss_weight": 0.0}, {"score": "sigmoid"}
    actual, expected = (routed(device, one, *case, level=-60)[2] for one in ("triton", "torch"))
    assert_close(actual, expected, torch.float32)
    torch.testing.assert_close(actual["weights"].sum(-1).cpu(), torch.ones(3, 19))
