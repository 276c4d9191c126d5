"""Llama (Touvron et al., 2023): a dense decoder with GQA, RoPE, RMSNorm and SwiGLU."""

from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Family
from meshmoe.models.families.common_keys import Keys, read_attention_bias
from meshmoe.models.families.hf_config import HFConfig


class Llama(Family):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    defaults: ClassVar[Keys] = {"max_position_embeddings": 2048}

    def read_attention(self, hf: HFConfig) -> Keys:
        return {"attention_bias": read_attention_bias(hf)}

    def write_attention(self, model: ModelConfig) -> Keys:
        config: Keys = {"attention_bias": model.attention_bias != "none"}
        # LlamaConfig needs the heads to divide the hidden size, whatever head_dim is. Leaving
        # head_dim out makes such a model fail the round trip, so it is not exported as Llama.
        if model.hidden_size % model.num_attention_heads == 0:
            config["head_dim"] = model.head_size
        return config
