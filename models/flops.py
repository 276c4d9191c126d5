"""The arithmetic that training needs, which is what MFU counts. Recompute is not part of it."""

from models.config import ModelConfig

# A multiply and an add, once in the forward pass and twice in the backward pass.
_FLOPS_A_WEIGHT = 6


def moe_layer_flops(config: ModelConfig) -> int:
    """For one token in one MoE layer, forward and backward: the router and the experts it uses."""
    moe = config.moe
    width = (moe.top_k + moe.num_shared_experts) * config.expert_width
    rows = moe.num_experts + moe.shared_expert_gate + (2 + moe.gated) * width
    return _FLOPS_A_WEIGHT * rows * config.hidden_size


def attention_core_flops(config: ModelConfig, seq_length: int) -> int:
    """For one token in one layer: two products with the half of the sequence that it can see."""
    return _FLOPS_A_WEIGHT * config.num_attention_heads * config.head_size * seq_length


def flops_per_token(config: ModelConfig, seq_length: int) -> int:
    """Of all matrix products, forward and backward."""
    assert config.vocab_size is not None
    layers, sparse = config.num_layers, len(config.moe_layers)
    projections = 2 * (config.num_attention_heads + config.key_value_heads) * config.head_size
    dense = (2 + config.moe.gated) * config.dense_width
    rows = layers * projections + (layers - sparse) * dense + config.vocab_size
    return (
        _FLOPS_A_WEIGHT * rows * config.hidden_size
        + sparse * moe_layer_flops(config)
        + layers * attention_core_flops(config, seq_length)
    )
