"""Attention over blocks of keys, against torch's own and its autograd."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from trainer import compat
from trainer.parallel import blocks

FORMS = {
    "plain": (blocks.plain, blocks.plain_backward),
    "flash": (compat.flash, compat.flash_backward),
}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_block_and_its_gradients(monkeypatch, device, form, causal):
    monkeypatch.setattr(blocks, "_MOST_SCORES", 2 * 4 * 12 * 5)  # 5 queries at a time
    half = (device, form) == ("cuda", "flash")
    dtype, tolerance = (torch.float16, 1e-2) if half else (torch.float32, 1e-5)
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(2, n, 12, 8, device=device).to(dtype) for n in (4, 2, 2, 4))
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    expected = scaled_dot_product_attention(*exact, is_causal=causal, enable_gqa=True)
    scores = exact[0] @ exact[1].repeat_interleave(2, 1).mT / 8**0.5
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)

    forward, backward = FORMS[form]
    out, lse = forward(q, k, v, causal)
    torch.testing.assert_close(
        [x.double() for x in (out, lse, *backward(grad, q, k, v, out, lse, causal))],
        [expected, scores.logsumexp(-1), *torch.autograd.grad(expected, exact, grad.double())],
        atol=tolerance,
        rtol=tolerance,
    )
