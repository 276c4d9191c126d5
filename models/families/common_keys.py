"""Reads and writes the config.json keys that families share: sizes, windows and layer types."""

from collections.abc import Iterable
from typing import Any

from meshmoe.models.config import ModelConfig
from meshmoe.models.config.fields import MAX_LAYERS
from meshmoe.models.families.hf_config import HFConfig, UnsupportedConfig, not_implemented

Keys = dict[str, Any]

COMMON_DEFAULTS = {
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
# transformers' names for our activations.
ACTIVATIONS = {name: name for name in ("silu", "gelu", "relu", "relu2")}
ACTIVATIONS["gelu_tanh"] = "gelu_pytorch_tanh"


def read_common(hf: HFConfig) -> Keys:
    """Return our keys for the sizes, the norm, the activation and the embedding."""
    if (layers := hf["num_hidden_layers"]) > MAX_LAYERS:
        raise UnsupportedConfig(f"has {layers:,} layers, and the limit is {MAX_LAYERS:,}.")
    keys = {
        "hidden_size": hf["hidden_size"],
        "num_layers": layers,
        "num_attention_heads": hf["num_attention_heads"],
        "num_query_groups": hf.get("num_key_value_heads"),
        "head_dim": hf.get("head_dim") or hf["hidden_size"] // hf["num_attention_heads"],
        "qk_norm": "none",
        "attention_bias": "none",
        "vocab_size": hf["vocab_size"],
        "max_position_embeddings": hf["max_position_embeddings"],
        "norm_eps": hf["rms_norm_eps"],
        "tie_embeddings": hf["tie_word_embeddings"],
        "init_std": hf.get("initializer_range") or 0.02,
    }
    if (pad := hf.get("pad_token_id")) is not None:
        keys["pad_token_id"] = pad + hf["vocab_size"] if pad < 0 else pad

    ours = {theirs: name for name, theirs in ACTIVATIONS.items()}
    activation = "silu" if hf["hidden_act"] == "swish" else hf["hidden_act"]
    if activation not in ours:
        raise not_implemented(hf.spelling("hidden_act"), activation, f"It has {', '.join(ours)}.")
    return keys | {"moe.activation": ours[activation]}


def write_common(model: ModelConfig) -> Keys:
    """Return the config.json keys for the sizes, the norm, the activation and the embedding."""
    return {
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.dense_width,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.key_value_heads,
        "hidden_act": ACTIVATIONS.get(model.moe.activation, "silu"),
        "rms_norm_eps": model.norm_eps,
        "initializer_range": model.init_std,
        "tie_word_embeddings": model.tie_embeddings,
        "pad_token_id": model.pad_token_id,
    }


def read_attention_bias(hf: HFConfig) -> str:
    """Return our `attention_bias` for the usual flag, which covers all four projections."""
    return "all" if hf.get("attention_bias") else "none"


def sliding_window_keys(hf: HFConfig, window: int | None, layers: Iterable[int]) -> Keys:
    """Return our keys for a sliding window on these layers."""
    layers = list(layers)
    if not (window and layers):
        return {}
    on_all_layers = len(layers) == hf["num_hidden_layers"]
    return {"sliding_window": window, "sliding_layers": None if on_all_layers else layers}


def sliding_layers(model: ModelConfig) -> list[int]:
    """Return the layers of `model` that have a sliding window."""
    return [layer for layer in range(model.num_layers) if model.window(layer) is not None]


def layers_of_type(types: list[str], wanted: str) -> list[int]:
    """Return the layers that a list such as `layer_types` marks as `wanted`."""
    return [layer for layer, kind in enumerate(types) if kind == wanted]


def window_layer_types(model: ModelConfig) -> list[str]:
    """Return `layer_types` for a family in which some layers have a sliding window."""
    layers = range(model.num_layers)
    return ["sliding_attention" if model.window(n) else "full_attention" for n in layers]


def shortest_pattern(values: list[str]) -> list[str]:
    """Return the shortest start of `values` that gives all of them when it repeats."""
    periods = range(1, len(values) + 1)
    return values[: next(n for n in periods if values[n:] == values[: len(values) - n])]
