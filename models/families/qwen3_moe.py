"""Qwen3-MoE (Yang et al., 2025): Qwen3's attention, and routed experts with no shared expert."""

from collections.abc import Iterator
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import qwen2, qwen2_moe
from meshmoe.models.families.base import MoEFamily
from meshmoe.models.families.common_keys import Keys, read_attention_bias, sliding_window_keys
from meshmoe.models.families.hf_config import HFConfig


class Qwen3Moe(MoEFamily):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    defaults: ClassVar[Keys] = qwen2_moe.QWEN_MOE_DEFAULTS | {
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
    }
    layer_types = qwen2.QWEN_LAYER_TYPES
    vllm_native = True

    def read_attention(self, hf: HFConfig) -> Keys:
        hf.accept("use_qk_norm")  # some configs repeat what the family always has
        # Unlike in the other Qwen families, the window is on all layers or on none.
        window = sliding_window_keys(hf, qwen2.window_size(hf), range(hf["num_hidden_layers"]))
        return {"qk_norm": "head", "attention_bias": read_attention_bias(hf), **window}

    def write_attention(self, model: ModelConfig) -> Keys:
        config = qwen2.write_window(model)
        config.pop("layer_types", None)
        bias = model.attention_bias != "none"
        return config | {"head_dim": model.head_size, "attention_bias": bias}

    def read_moe(self, hf: HFConfig) -> Keys:
        return qwen2_moe.read_routed_experts(hf)

    def write_moe(self, model: ModelConfig) -> Keys:
        return qwen2_moe.write_routed_experts(model)

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        yield from super().vllm_errors(model)
        if model.attention_bias == "all":
            yield "model.attention_bias=all (vLLM drops the output projection's bias)"
