import pytest
import torch

from tests.helpers import assert_within_bounds
from tests.models.helpers import context_for, small_model


def router_and_input(**moe):
    torch.manual_seed(0)
    return small_model(moe).layers["0"].moe.router, torch.randn(3, 10, 32)


def test_losses_and_their_gradient_follow_the_formulas():
    router, x = router_and_input(balance_loss_weight=0.7, z_loss_weight=0.2)
    lengths = [10, 4, 0]
    token_mask = torch.arange(10) < torch.tensor(lengths)[:, None]
    context = context_for(x, token_mask, aux_loss_scale=1 / 14)
    _, weights = router(x, context)
    (weights * 0).sum().backward()

    weight = router.weight.detach().requires_grad_()
    balance = z = 0
    for sequence, length in zip(x[:2], lengths, strict=False):
        logits = sequence[:length] @ weight.T
        shares = logits.topk(2).indices.flatten().bincount(minlength=6) / (2 * length)
        balance += length * 6 * (shares * logits.softmax(-1).mean(0)).sum()
        z += logits.logsumexp(-1).square().sum()
    ((0.7 * balance + 0.2 * z) / 14).backward()

    report = context.reports[0]
    torch.testing.assert_close((report.balance_loss, report.z_loss), (balance, z))
    assert report.counts.sum() == 14 * 2
    assert_within_bounds({"weight": router.weight.grad}, {"weight": weight.grad})


def test_forced_choices_are_taken_and_their_gap_is_reported():
    router, x = router_and_input()
    scores = (x @ router.weight.T).softmax(-1).detach().sort(descending=True)
    forced = scores.indices[..., [0, 2]]
    context = context_for(x, forced_choices={0: forced})
    choices, _ = router(x, context)
    assert torch.equal(choices, forced)
    gap = (scores.values[..., 1] - scores.values[..., 2]).max()
    torch.testing.assert_close(context.reports[0].replay_gap, gap)


def test_scores_are_fp32_and_counts_exact_under_bf16():
    router, _ = router_and_input()
    x = torch.randn(1, 20_421, 32).bfloat16()
    context = context_for(x)
    choices, weights = router.bfloat16()(x, context)
    assert weights.dtype == torch.float32
    assert torch.equal(context.reports[0].counts, choices.flatten().bincount())


@pytest.mark.parametrize("level", [-60.0, -200.0, 0.0])
def test_normalised_sigmoid_scores_sum_to_1_at_any_scale(level):
    router = small_model({"top_k": 2}, {"score": "sigmoid"}).layers["0"].moe.router
    logits = torch.tensor([0.0, 0.5, -30, -30, -30, -30]) + level
    router.weight.data.copy_(logits[:, None].expand(-1, 32) / 32)
    context = context_for(x := torch.ones(1, 10, 32))
    context.forced_choices = {0: torch.tensor([0, 1]).expand(1, 10, 2)}
    _, weights = router(x, context)
    scores = logits.double().sigmoid()[:2]
    torch.testing.assert_close(weights[0, 0], (scores / scores.sum()).float(), rtol=1e-4, atol=0)
    assert context.reports[0].balance_loss.item() == pytest.approx(10 * 3)
