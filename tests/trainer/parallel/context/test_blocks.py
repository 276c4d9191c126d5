"""Attention over one KV block, against torch's attention and autograd."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from meshmoe.trainer import compat
from meshmoe.trainer.parallel.context import blocks

IMPLEMENTATIONS = {
    "unfused": (blocks.unfused_attention, blocks.unfused_attention_backward),
    "flash": (compat.cpu_flash, compat.cpu_flash_backward),
}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_block_and_its_gradients(monkeypatch, implementation, causal):
    monkeypatch.setattr(blocks, "_MAX_SCORES", 2 * 4 * 12 * 5)  # 5 queries at a time
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(2, n, 12, 8) for n in (4, 2, 2, 4))
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    expected = scaled_dot_product_attention(*exact, is_causal=causal, enable_gqa=True)
    scores = exact[0] @ exact[1].repeat_interleave(2, 1).mT / 8**0.5
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)

    forward, backward = IMPLEMENTATIONS[implementation]
    out, lse = forward(q, k, v, causal)
    torch.testing.assert_close(
        [x.double() for x in (out, lse, *backward(grad, q, k, v, out, lse, causal))],
        [expected, scores.logsumexp(-1), *torch.autograd.grad(expected, exact, grad.double())],
        atol=1e-5,
        rtol=1e-5,
    )
