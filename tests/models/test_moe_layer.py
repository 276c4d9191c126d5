"""What no family of transformers has: plain experts, capacity, jitter, the bias's update."""

import math

import pytest
import torch
from torch.nn import functional as F

from meshmoe.models.moe import top_k
from tests.helpers import compose
from tests.models.helpers import context_for, small_config, small_model


def layer_and_input(moe=None, **router):
    torch.manual_seed(0)
    return small_model(moe, router).layers["0"].moe, torch.randn(3, 10, 32)


def test_plain_experts_follow_the_formula():
    layer, x = layer_and_input({"gated": False, "activation": "gelu", "num_shared_experts": 1})
    ids, weights = layer.router(x, context_for(x))
    w_in, w_out, shared = layer.experts.w_in[ids, 0], layer.experts.w_out[ids], layer.shared
    hidden = F.gelu(torch.einsum("bsh,bskwh->bskw", x, w_in))
    expected = torch.einsum("bskw,bskhw,bsk->bsh", hidden, w_out, weights)
    expected += F.gelu(x @ shared.up_proj.weight.T) @ shared.down_proj.weight.T
    torch.testing.assert_close(layer(x, context_for(x)), expected)


@pytest.mark.parametrize(
    ("overrides", "moe_layers"),
    [
        ("model.moe.first_dense_layers=2", [2, 3, 4, 5]),
        ("model.moe.dense_every=3", [0, 1, 3, 4]),
        ("model.moe.moe_every=2 model.moe.first_dense_layers=2", [3, 5]),
        ("model.moe.num_experts=0", []),
    ],
)
def test_which_layers_are_dense(overrides, moe_layers):
    assert compose("model.num_layers=6", overrides).model.moe_layers == moe_layers


@pytest.mark.parametrize(
    ("overrides", "expert", "dense"),
    [
        ("", 64, 128),
        ("model.expansion_ratio=4", 512, 512),
        ("model.ffn_hidden_size=96 model.moe.ffn_hidden_size=8 model.moe.dense_every=2", 8, 96),
    ],
)
def test_widths(overrides, expert, dense):
    model = compose(overrides).model
    assert (model.expert_width, model.dense_width) == (expert, dense)


def test_capacity_drops_the_lowest_scores_and_never_counts_padding():
    layer, x = layer_and_input({"capacity_factor": 0.7})
    token_mask = torch.arange(10) < torch.tensor([10, 10, 3])[:, None]
    context = context_for(x, token_mask)
    ids, weights = layer.router(x, context)
    report, scores = context.reports[0], (x @ layer.router.weight.T).softmax(-1)
    capacity = math.ceil(0.7 * 23 * 2 / 6)
    for expert in range(6):
        wanted = scores[..., expert][(report.choices == expert).any(-1) & token_mask]
        kept = scores[..., expert][(ids == expert).any(-1)]
        assert sorted(kept.tolist()) == sorted(wanted.tolist())[-capacity:]
    assert report.dropped == (report.counts - capacity).clamp(min=0).sum() > 0

    rows = x.flatten(0, 1), report.choices.flatten(0, 1), (weights * (ids >= 0)).flatten(0, 1)
    torch.testing.assert_close(layer(x, context).flatten(0, 1), layer.experts(*rows, None))
    assert (layer.router(x, context_for(x, training=False))[0] >= 0).all()


def test_jitter_depends_on_seed_sample_layer_and_position_alone():
    model, ones = small_model(router={"jitter": 0.25}), torch.ones(3, 10, 32)

    def noise(x=ones, layer=0, **settings):
        return model.routers()[layer]._jittered(x, context_for(x, **settings))

    full = noise()
    assert 0.75 <= full.min() < 0.76 and 1.24 < full.max() <= 1.25
    assert len(full.unique()) > 0.99 * full.numel()
    assert torch.equal(noise(ones[:1, :4], samples=torch.tensor([2])), full[2:, :4])
    assert not torch.equal(noise(seed=1), full)
    assert not torch.equal(noise(layer=1), full)
    assert torch.equal(noise(training=False), ones)


def test_the_bias_sways_the_choice_and_not_the_weights():
    layer, x = layer_and_input(score="sigmoid", renormalize=False, bias_update_rate=0.1)
    layer.router.bias[4] = 10
    ids, weights = layer.router(x, context_for(x))
    assert (ids[..., 0] == 4).all()
    torch.testing.assert_close(weights[..., 0], (x @ layer.router.weight[4]).sigmoid())


def test_the_bias_moves_by_exact_counts():
    """In bf16, 40,840 and 40,960 are one number; in fp32, so are 2**24 and 2**24 + 1."""
    for mean, gap in ((40_960, 120), (2**24, 1)):
        router = layer_and_input(bias_update_rate=0.001)[0].router
        router.update(torch.tensor([mean - gap, mean + gap, mean, mean, mean, mean]), {})
        assert torch.equal(router.bias, torch.tensor([0.001, -0.001, 0, 0, 0, 0]))


def test_forced_balance_is_even():
    layer, x = layer_and_input(force_balance=True)
    ids, _ = layer.router(x, context_for(x))
    assert ids.flatten().bincount().tolist() == [10] * 6


def test_groups_can_be_ranked_by_their_best_score():
    scores = torch.tensor([0.9, 0.0, 0.1, 0.6, 0.5, 0.2])
    for ranking, expected in (("max", [0, 2]), ("top2", [3, 4])):
        moe = small_config(router={"num_groups": 2, "group_score": ranking}).moe
        assert top_k.top_experts(scores, moe).tolist() == expected


def test_a_near_tie_between_groups_is_a_small_gap():
    moe = small_config(router={"num_groups": 2}).moe
    scores = torch.tensor([0.9, 0.1, 0.0, 0.5, 0.500001, 0.2])
    assert top_k.replay_gap(scores, torch.tensor([0, 1]), moe) < top_k.TIE
    assert top_k.replay_gap(scores, torch.tensor([0, 2]), moe) == pytest.approx(0.1)
    scores[3] = 0.8
    # The second group leads by 0.3, and a rounding error of that size would explain the choice.
    assert top_k.replay_gap(scores, torch.tensor([0, 1]), moe) == pytest.approx(1.3 - 1, abs=1e-5)
