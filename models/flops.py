"""The arithmetic that training needs, which is what MFU counts. Recompute is not part of it."""

from meshmoe.models.config import ModelConfig

# A multiply and an add, once in the forward pass and twice in the backward pass.
_FLOPS_A_WEIGHT = 6


def moe_layer_flops(config: ModelConfig) -> int:
    """For one token in one MoE layer, forward and backward: the router and the experts it uses."""
    moe = config.moe
    width = moe.top_k * config.expert_width + config.shared_width
    rows = moe.num_experts + moe.shared_expert_gate + (2 + moe.gated) * width
    return _FLOPS_A_WEIGHT * rows * config.hidden_size


def attention_core_flops(config: ModelConfig, seq_length: int, layer: int = 0) -> int:
    """For one token in one layer: two products with the keys that it sees, on average."""
    window = min(config.window(layer) or seq_length, seq_length)
    twice_seen = 2 * window - window**2 // seq_length
    sizes = config.num_attention_heads * (config.head_size + config.value_size)
    return _FLOPS_A_WEIGHT * sizes * twice_seen // 2


def _attention_weights(config: ModelConfig) -> int:
    hidden, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
    if not (rank := config.latent.kv_rank):
        return 2 * (heads + config.key_value_heads) * size * hidden
    q_rank, rotated, value = config.latent.q_rank, config.rotated_size, config.value_size
    queries = q_rank * (hidden + heads * size) if q_rank else hidden * heads * size
    keys_and_values = hidden * (rank + rotated) + rank * heads * (size - rotated + value)
    return queries + keys_and_values + heads * value * hidden


def flops_per_token(config: ModelConfig, seq_length: int) -> int:
    """Of all matrix products, forward and backward."""
    assert config.vocab_size is not None
    layers, sparse = config.num_layers, len(config.moe_layers)
    dense = (2 + config.moe.gated) * config.dense_width
    rows = (layers - sparse) * dense + config.vocab_size
    return (
        _FLOPS_A_WEIGHT * (rows * config.hidden_size + layers * _attention_weights(config))
        + sparse * moe_layer_flops(config)
        + sum(attention_core_flops(config, seq_length, layer) for layer in range(layers))
    )
