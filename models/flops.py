"""Model FLOPs for MFU, counted as in PaLM (Chowdhery et al., 2022): recompute is not included."""

from typing import TypeVar

import numpy as np

from meshmoe.models.config import ModelConfig

Count = TypeVar("Count", int, np.ndarray)

# A multiply and an add, in each of the forward pass, the dgrad and the wgrad.
_FLOPS_PER_WEIGHT = 6


def _mlp_matrices(config: ModelConfig) -> int:
    return 3 if config.moe.gated else 2


def moe_layer_flops(config: ModelConfig) -> int:
    """Count one token's training FLOPs in one MoE layer: the router and the active experts."""
    moe, hidden, matrices = config.moe, config.hidden_size, _mlp_matrices(config)
    routed = matrices * moe.top_k * config.expert_width * (moe.latent_size or hidden)
    rows = moe.num_experts + matrices * config.shared_width + 2 * (moe.latent_size or 0)
    if moe.shared_expert_gate:
        rows += 1
    return _FLOPS_PER_WEIGHT * (routed + rows * hidden)


def attention_core_flops(config: ModelConfig, seq_length: int, layer: int = 0) -> int:
    """Count one token's training FLOPs in QK^T and PV, for the mean number of keys that it sees."""
    window = min(config.window(layer) or seq_length, seq_length)
    twice_mean_keys = 2 * window - window**2 // seq_length
    size = config.attention_shape(layer).head_size
    sizes = config.num_attention_heads * (size + (config.latent.value_dim or size))
    return _FLOPS_PER_WEIGHT * sizes * twice_mean_keys // 2


def _attention_weights(config: ModelConfig, layer: int) -> int:
    hidden, heads = config.hidden_size, config.num_attention_heads
    size, kv_heads, keys_as_values, _ = config.attention_shape(layer)
    value = config.latent.value_dim or size
    output = heads * value * hidden * (2 if config.attention_gate else 1)
    if not (rank := config.latent.kv_rank):
        return (heads + kv_heads * (1 if keys_as_values else 2)) * size * hidden + output
    q_rank, rope_size = config.latent.q_rank, config.rotary_dim
    queries = q_rank * (hidden + heads * size) if q_rank else hidden * heads * size
    return (
        queries + hidden * (rank + rope_size) + rank * heads * (size - rope_size + value) + output
    )


def _mixer_flops(config: ModelConfig, seq_length: int, layer: int) -> int:
    """Count a recurrence as it runs token by token, whatever its chunked form adds."""
    if (mixer := config.mixer(layer)) == "none":
        return 0
    if mixer == "attention":
        core = attention_core_flops(config, seq_length, layer)
        return _FLOPS_PER_WEIGHT * _attention_weights(config, layer) + core
    key_heads, heads, key_size, value_size, _ = config.recurrent_shapes[mixer]
    # Each token writes the state and reads it. The delta rule has a second gate and a second read.
    gates, state_passes = (2, 3) if mixer == "delta_net" else (1, 2)
    rows = 2 * key_heads * key_size + 3 * heads * value_size + gates * heads
    state = heads * key_size * value_size
    return _FLOPS_PER_WEIGHT * (rows * config.hidden_size + state_passes * state)


def flops_per_token(config: ModelConfig, seq_length: int, *, wgrads: bool = True) -> int:
    """Count one token's FLOPs in all matmuls, forward and backward, or without the `wgrads`."""
    if not wgrads:  # attention's core has no weights, so it keeps its full backward pass
        cores = sum(attention_core_flops(config, seq_length, n) for n in config.attention_layers)
        return (flops_per_token(config, seq_length) - cores) * 2 // 3 + cores
    assert config.vocab_size is not None
    rows = len(config.mlp_layers) * _mlp_matrices(config) * config.dense_width + config.vocab_size
    rows += config.mtp.num_layers * (2 * config.hidden_size + config.vocab_size)
    return (
        _FLOPS_PER_WEIGHT * rows * config.hidden_size
        + len(config.moe_layers) * moe_layer_flops(config)
        + sum(_mixer_flops(config, seq_length, layer) for layer in config.all_layers)
    )


def image_flops(config: ModelConfig, patches: Count) -> Count:
    """Count the FLOPs of the vision encoder's forward pass over an image of this many patches."""
    vision, hidden = config.vision, config.vision.hidden_size
    layer = hidden * (4 * hidden + 2 * vision.ffn_hidden_size + 2 * patches)
    embedding = hidden * (vision.patch_values + vision.num_position_embeddings)
    mergers = vision.levels * hidden * (vision.merged_size + config.hidden_size)
    return 2 * patches * (vision.num_layers * layer + embedding + mergers)


def encoder_flops_factor(config: ModelConfig, backward_layers: int, *, wgrads: bool) -> float:
    """Return the vision encoder's FLOPs in a step, over those of its forward pass."""
    return 1 + (2 if wgrads else 1) * backward_layers / config.vision.num_layers
