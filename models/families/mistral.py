"""Mistral (Jiang et al., 2023): Llama with an optional sliding window on all layers."""

from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Family
from meshmoe.models.families.common_keys import Keys, sliding_layers, sliding_window_keys
from meshmoe.models.families.hf_config import HFConfig


class Mistral(Family):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    vllm_native = True

    def read_attention(self, hf: HFConfig) -> Keys:
        return sliding_window_keys(hf, hf.get("sliding_window"), range(hf["num_hidden_layers"]))

    def write_attention(self, model: ModelConfig) -> Keys:
        window = model.sliding_window if sliding_layers(model) else None
        return {"head_dim": model.head_size, "sliding_window": window}
