"""Model FLOPs for MFU, counted as in PaLM (Chowdhery et al., 2022): recompute is not included."""

from meshmoe.models.config import ModelConfig

# A multiply and an add, in each of the forward pass, the dgrad and the wgrad.
_FLOPS_PER_WEIGHT = 6


def _mlp_matrices(config: ModelConfig) -> int:
    return 3 if config.moe.gated else 2


def moe_layer_flops(config: ModelConfig) -> int:
    """Count one token's training FLOPs in one MoE layer: the router and the active experts."""
    moe = config.moe
    width = moe.top_k * config.expert_width + config.shared_width
    rows = moe.num_experts + _mlp_matrices(config) * width
    if moe.shared_expert_gate:
        rows += 1
    return _FLOPS_PER_WEIGHT * rows * config.hidden_size


def attention_core_flops(config: ModelConfig, seq_length: int, layer: int = 0) -> int:
    """Count one token's training FLOPs in QK^T and PV, for the mean number of keys that it sees."""
    window = min(config.window(layer) or seq_length, seq_length)
    twice_mean_keys = 2 * window - window**2 // seq_length
    sizes = config.num_attention_heads * (config.head_size + config.value_size)
    return _FLOPS_PER_WEIGHT * sizes * twice_mean_keys // 2


def _attention_weights(config: ModelConfig) -> int:
    hidden, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
    if not (rank := config.latent.kv_rank):
        return 2 * (heads + config.key_value_heads) * size * hidden
    q_rank, rope_size, value = config.latent.q_rank, config.rotary_dim, config.value_size
    queries = q_rank * (hidden + heads * size) if q_rank else hidden * heads * size
    keys_and_values = hidden * (rank + rope_size) + rank * heads * (size - rope_size + value)
    return queries + keys_and_values + heads * value * hidden


def flops_per_token(config: ModelConfig, seq_length: int) -> int:
    """Count one token's FLOPs in all matmuls, forward and backward."""
    assert config.vocab_size is not None
    layers, sparse = config.num_layers, len(config.moe_layers)
    rows = (layers - sparse) * _mlp_matrices(config) * config.dense_width + config.vocab_size
    return (
        _FLOPS_PER_WEIGHT * (rows * config.hidden_size + layers * _attention_weights(config))
        + sparse * moe_layer_flops(config)
        + sum(attention_core_flops(config, seq_length, layer) for layer in range(layers))
    )
