"""Attention over blocks of keys, against torch's own and its autograd."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from meshmoe.models.attention.documents import Documents
from meshmoe.trainer import compat
from meshmoe.trainer.parallel.context import blocks, ring

FORMS = {
    "plain": (blocks.plain, blocks.plain_backward),
    "flash": (compat.cpu_flash, compat.cpu_flash_backward),
}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_block_and_its_gradients(monkeypatch, form, causal):
    monkeypatch.setattr(blocks, "_MOST_SCORES", 2 * 4 * 12 * 5)  # 5 queries at a time
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(2, n, 12, 8) for n in (4, 2, 2, 4))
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
        atol=1e-5,
        rtol=1e-5,
    )


def ring_of_one_rank_at_a_time(length, ranks, window, documents, kernel):
    """How often each query meets each key over all ranks and steps: [rows, S, S]."""
    met = torch.zeros(2, length, length, dtype=torch.int64)
    held = [ring.ring_positions(length, rank, ranks, "cpu") for rank in range(ranks)]
    for rank in range(ranks):
        plan = ring._Plan(SimpleNamespace(rank=rank, size=ranks), window, documents, kernel)
        for step in range(ranks):
            for (row, _, queries), (*_, keys), mask in ring._tiles(step, length // ranks, plan):
                queries, keys = held[rank][queries], held[rank - step][keys]
                seen = torch.ones(len(queries), len(keys), dtype=torch.int64)
                if mask.causal:
                    assert len(queries) == len(keys)
                    seen = seen.triu() if mask.flipped else seen.tril()
                if mask.window:
                    assert kernel == "flash"
                    seen = seen.triu(1 - mask.window)
                assert seen.any(1).all()
                # The forward pass starts a query's sum on the diagonal.
                assert met[row, queries].any() != (mask.causal and not mask.flipped)
                met[row, queries[:, None], keys] += seen
    return met


@pytest.mark.parametrize("kernel", ["torch", "flash"])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("packed", [False, True])
def test_the_rings_tiles_cover_each_visible_pair_once(packed, ranks, kernel):
    starts = torch.zeros(2, 24, dtype=torch.bool)
    starts[0, [1, 14]] = starts[1, [5, 6, 23]] = packed
    document, back = starts.cumsum(1), torch.arange(24)[:, None] - torch.arange(24)
    for window in [None, 1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 19, 23, 24]:
        documents = Documents(starts) if packed else None
        visible = (back >= 0) & (back < (window or 24)) & (document[..., None] == document[:, None])
        met = ring_of_one_rank_at_a_time(24, ranks, window, documents, kernel)
        assert torch.equal(met, visible.long()), window
