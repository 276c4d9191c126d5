"""The layer against the MoE blocks of transformers."""

import pytest
import torch
from transformers import DeepseekV3Config, MixtralConfig, Qwen2MoeConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock

from meshmoe.models.moe.backends import BACKENDS
from meshmoe.models.moe.layer import MoE
from tests.helpers import SMALL, compose
from tests.models.helpers import context_for

SHAPE = {"hidden_size": 32, "num_experts_per_tok": 4, "experts_implementation": "eager"}


def mixtral(activation="silu"):
    config = MixtralConfig(
        **SHAPE, num_local_experts=32, intermediate_size=16, hidden_act=activation
    )
    return MixtralSparseMoeBlock(config), f"router=softmax model.moe.activation={activation}", {}


def qwen2_moe():
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 48}
    config = Qwen2MoeConfig(**SHAPE, **sizes, num_experts=32, norm_topk_prob=False)
    ours = "router=softmax_raw model.moe.num_shared_experts=3 model.moe.shared_expert_gate=true"
    names = {"shared.output_gate": "shared_expert_gate", "shared.": "shared_expert."}
    return Qwen2MoeSparseMoeBlock(config), ours, names


def deepseek_v3():
    """Its groups and its scale are the defaults of transformers' config."""
    config = DeepseekV3Config(**SHAPE, n_routed_experts=32, moe_intermediate_size=16)
    ours = "router=deepseek_v3 model.moe.num_shared_experts=1"
    return DeepseekV3MoE(config), ours, {"shared.": "shared_experts."}


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize(
    "family", [mixtral, lambda: mixtral("gelu"), lambda: mixtral("relu"), qwen2_moe, deepseek_v3]
)
def test_same_choices_outputs_and_gradients(family, backend):
    torch.manual_seed(0)
    theirs, overrides, names = family()
    ours = MoE(compose(*SMALL, "model.moe.num_experts=32 model.moe.top_k=4", overrides).model, 0)
    ours.experts.backend = BACKENDS[backend]
    names |= {"router": "gate", "w_in": "gate_up_proj", "w_out": "down_proj"}
    pairs = []
    with torch.no_grad():
        for name, weight in ours.named_parameters():
            for old, new in names.items():
                name = name.replace(old, new)
            other = theirs.get_parameter(name)
            other.copy_(weight.normal_(std=0.15).view(other.shape))
            pairs.append((weight, other))
        if ours.router.bias is not None:
            theirs.gate.e_score_correction_bias.copy_(ours.router.bias.normal_(std=0.1))
    assert len(pairs) == len(list(theirs.parameters()))
    x, upstream = torch.randn(2, 24, 32, requires_grad=True), torch.randn(2, 24, 32) / 4
    context = context_for(x)

    outputs = ours(x, context), theirs(x)
    choices = context.reports[0].choices.flatten(0, 1), theirs.gate(x)[2]
    assert torch.equal(*(ids.sort().values for ids in choices))
    sides = zip(outputs, zip((x, x), *pairs, strict=True), strict=True)
    results = [(out, *torch.autograd.grad(out, leaves, upstream)) for out, leaves in sides]
    for actual, expected in zip(*results, strict=True):
        assert (actual.view(expected.shape) - expected).abs().max() < 1e-5
