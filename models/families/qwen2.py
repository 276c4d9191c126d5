"""Qwen2 (Yang et al., 2024): Llama with a QKV bias, and a sliding window on the later layers.

The other Qwen families share its keys for the window, and import the functions below.
"""

from collections.abc import Iterable
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Family
from meshmoe.models.families.common_keys import (
    Keys,
    layers_of_type,
    sliding_layers,
    sliding_window_keys,
    window_layer_types,
)
from meshmoe.models.families.hf_config import HFConfig

QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
QWEN_LAYER_TYPES = "full_attention", "sliding_attention"


class Qwen2(Family):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    defaults: ClassVar[Keys] = QWEN_DEFAULTS | {"num_key_value_heads": 32}
    layer_types = QWEN_LAYER_TYPES
    forces_tokenizer_class = True

    def read_attention(self, hf: HFConfig) -> Keys:
        hf.accept("attention_bias")  # some configs repeat what the family always has
        return {"attention_bias": "qkv", **read_window(hf)}

    def write_attention(self, model: ModelConfig) -> Keys:
        return {"head_dim": model.head_size, **write_window(model)}


def window_size(hf: HFConfig) -> int | None:
    """Return the size of the sliding window, or None if it is switched off."""
    window = hf.get("sliding_window")
    return window if hf.get("use_sliding_window") else None


def read_window(hf: HFConfig, *, alternating: bool = False) -> Keys:
    """Return our keys for the window, on the layers that `layer_types` marks.

    Without `layer_types`, the window is on the layers from `max_window_layers` on, or with
    `alternating`, on every second layer before that one.
    """
    if not (window := window_size(hf)):
        return {}
    all_layers = range(hf["num_hidden_layers"])
    layers: Iterable[int]
    if types := hf.get("layer_types"):
        layers = layers_of_type(types, "sliding_attention")
    elif alternating:
        layers = all_layers[: hf["max_window_layers"] : 2]
    else:
        layers = all_layers[hf["max_window_layers"] :]
    return sliding_window_keys(hf, window, layers)


def write_window(model: ModelConfig) -> Keys:
    """Return the config.json keys for the window, for transformers 4 and 5."""
    layers = sliding_layers(model)
    config: Keys = {
        "use_sliding_window": bool(layers),
        "sliding_window": model.sliding_window if layers else None,
        "max_window_layers": min(layers, default=model.num_layers),
    }
    if layers:
        config["layer_types"] = window_layer_types(model)
    return config
