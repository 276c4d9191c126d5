"""Qwen3 (Yang et al., 2025): Qwen2 with QK norm on each head, and no QKV bias."""

from collections.abc import Iterator
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import qwen2
from meshmoe.models.families.base import Family
from meshmoe.models.families.common_keys import Keys, read_attention_bias, sliding_layers
from meshmoe.models.families.hf_config import HFConfig


class Qwen3(Family):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    defaults: ClassVar[Keys] = qwen2.QWEN_DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128}
    layer_types = qwen2.QWEN_LAYER_TYPES
    vllm_native = True

    def read_attention(self, hf: HFConfig) -> Keys:
        hf.accept("use_qk_norm")  # some configs repeat what the family always has
        keys = {"qk_norm": "head", "attention_bias": read_attention_bias(hf)}
        return keys | qwen2.read_window(hf)

    def write_attention(self, model: ModelConfig) -> Keys:
        config = {"head_dim": model.head_size, "attention_bias": model.attention_bias != "none"}
        return config | qwen2.write_window(model)

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        yield from super().vllm_errors(model)
        if model.attention_bias == "all":
            yield "model.attention_bias=all (vLLM drops the output projection's bias)"
        if 0 < len(sliding_layers(model)) < model.num_layers:
            yield f"model.sliding_layers={model.sliding_layers} (vLLM gives no layer a window)"
