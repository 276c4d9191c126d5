"""Converters, wrappers, fused projections, the head's log-probabilities and the KV cache."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from meshmoe.models.attention.mixer import KVCache
from meshmoe.models.build import convert
from meshmoe.models.config import LatentConfig
from meshmoe.models.kernels.loss import IGNORED_LABEL, VocabShard, token_log_probs
from meshmoe.models.kernels.matmul import Matmul
from meshmoe.models.layers.linear import Linear
from meshmoe.models.layers.module import wrap
from meshmoe.models.moe.backends import BACKENDS
from meshmoe.trainer.engine.generate import generate
from tests.helpers import assert_within_bounds
from tests.models.helpers import context_for, random_tokens, small_model

MIXED = {"first_dense_layers": 1, "num_shared_experts": 1}


def loss_and_gradients(model):
    tokens = random_tokens()
    model.zero_grad()
    loss = model(tokens, context_for(tokens), tokens.roll(1))
    loss.backward()
    return {"loss": loss.detach()} | {name: w.grad for name, w in model.named_parameters()}


def with_doubled(names):
    """What a model gives whose weights of these names are doubled on their way in."""
    model = small_model(MIXED)
    with torch.no_grad():
        for name in names:
            model.get_parameter(name).mul_(2)
    results = loss_and_gradients(model)
    return results | {name: 2 * results[name] for name in names}


class Doubling(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def subclass(layer):
    layer.__class__ = Doubling


def hook(layer):
    layer.register_forward_hook(lambda _, args, out: 2 * out)


def wrapper(layer):
    wrap(layer, lambda forward: lambda x: 2 * forward(x))


def instance_attribute(layer):
    layer.forward = lambda x: 2 * F.linear(x, layer.weight)


@pytest.mark.parametrize("double", [subclass, hook, wrapper, instance_attribute])
@pytest.mark.parametrize("name", ["layers.0.attention.v_proj", "layers.0.ffn.up_proj"])
def test_a_fused_projection_calls_a_layer_that_does_more(double, name):
    model = small_model(MIXED)
    double(model.get_submodule(name))
    assert_within_bounds(loss_and_gradients(model), with_doubled([f"{name}.weight"]))


def test_a_fused_projection_takes_one_of_torchs_layers():
    model = small_model(MIXED)
    expected, attention = loss_and_gradients(model), model.layers["0"].attention
    replacement = nn.Linear(32, 16, bias=False)
    replacement.weight, attention.k_proj = attention.k_proj.weight, replacement
    assert_within_bounds(loss_and_gradients(model), expected)


@dataclass(frozen=True)
class DoubledWeight(Matmul):
    def weight(self, stored, dtype):
        return 2 * stored.to(dtype)


@dataclass(frozen=True)
class DoubledGemms(Matmul):
    def forward(self, x, weight, offsets=None):
        return 2 * super().forward(x, weight, offsets)

    def dgrad(self, grad, weight, offsets=None):
        return 2 * super().dgrad(grad, weight, offsets)

    def wgrad(self, grad, x, offsets=None):
        return 2 * super().wgrad(grad, x, offsets)


def converted(matmul, backend):
    model = small_model(MIXED)
    model.layers["1"].moe.experts.backend = BACKENDS[backend]
    convert(model, lambda _: matmul())
    return model


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("matmul", [DoubledWeight, DoubledGemms])
def test_a_converter_reaches_every_projection_and_expert(matmul, backend):
    model = converted(matmul, backend)
    names = [n for n, _ in model.named_parameters() if "_proj." in n or ".experts." in n]
    assert_within_bounds(loss_and_gradients(model), with_doubled(names))


def test_a_backend_with_gemms_of_its_own_refuses_a_converters():
    with pytest.raises(NotImplementedError, match="triton cannot run the GEMMs of DoubledGemms"):
        loss_and_gradients(converted(DoubledGemms, "triton"))


def test_wrappers_nest_in_order_inside_hooks_and_rename_nothing():
    module, order = nn.Linear(2, 2), []
    module.register_forward_pre_hook(lambda *_: order.append("hook"))
    for name in ("inner", "outer"):
        wrap(module, lambda forward, name=name: lambda x: order.append(name) or forward(x))
    module(torch.ones(2))
    assert order == ["hook", "outer", "inner"]
    assert isinstance(module, nn.Linear) and list(module.state_dict()) == ["weight", "bias"]


def test_log_probs_equal_those_from_the_logits():
    model, tokens = small_model(), random_tokens()
    expected = model.logits(tokens)[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    torch.testing.assert_close(model.log_probs(tokens), expected)


def test_log_probs_of_vocabulary_shards_sum_to_the_global_ones():
    torch.manual_seed(0)
    x, weight = (torch.randn(n, 8, requires_grad=True) for n in (300, 60))
    labels, upstream = torch.randint(35, (300,)), torch.randn(300)
    labels[::7] = IGNORED_LABEL
    lse = (x @ weight[:35].T).logsumexp(-1)
    total = 0
    for first, rows in ((0, 20), (20, 15), (40, 0)):  # the last shard is all padding
        shard = VocabShard(first, rows, lambda local: lse[:256] if len(local) == 256 else lse[256:])
        total += token_log_probs(x, weight[first : first + 20], labels, shard)
    expected = -F.cross_entropy(x @ weight[:35].T, labels, reduction="none")
    for actual in (total, token_log_probs(x, weight[:35], labels)):
        torch.testing.assert_close(actual, expected)
        grads = (torch.autograd.grad(y, (x, weight), upstream, True) for y in (actual, expected))
        assert_within_bounds(*(dict(enumerate(pair)) for pair in grads))


ATTENTIONS = [
    {},
    {"qk_norm": "all_heads", "sliding_window": 4},
    {"latent": LatentConfig(kv_rank=8, q_rank=12), "qk_norm": "none", "num_query_groups": None},
]


@pytest.mark.parametrize("settings", ATTENTIONS)
def test_decoding_with_a_kv_cache_gives_the_full_sequences_logits(settings):
    model, tokens, cache = small_model(**settings), random_tokens(), KVCache()
    steps = [model.logits(part, cache) for part in tokens.split([6, *[1] * 14], 1)]
    torch.testing.assert_close(torch.cat(steps, 1), model.logits(tokens))
    with pytest.raises(ValueError, match="one token at a time"):
        model.logits(tokens, cache)


def test_greedy_generation_follows_the_logits_past_the_window():
    model, expected = small_model(), [1, 2, 3]
    for _ in range(10):
        expected.append(int(model.logits(torch.tensor([expected[-8:]]))[0, -1].argmax()))
    settings = {"window": 8, "vocabulary": 50, "temperature": 0, "seed": 0, "ends": ()}
    assert list(generate(model, expected[:3], count=10, **settings)) == expected[3:]
