"""GLM-4.5 (GLM Team, 2025) and GLM-4.7-Flash: DeepSeek-V3's experts, router and MTP layer.

The first has GQA with RoPE on half of each head, and the second has MLA.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import deepseek_v3
from meshmoe.models.families.base import MoEFamily, empty_shared_expert
from meshmoe.models.families.common_keys import Keys, layers_of_type
from meshmoe.models.families.deepseek_v3 import DeepseekV3
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.tensor_names import Shape

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}


class Glm4Moe(MoEFamily):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    defaults: ClassVar[Keys] = _DEFAULTS | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.0,
        "partial_rotary_factor": 0.5,
    }
    partial_rope = True
    experts_key = "n_routed_experts"
    has_aux_loss = False
    has_router_bias = True
    names = DeepseekV3.names
    vllm_native = True
    vllm_ties_head = False

    def read_attention(self, hf: HFConfig) -> Keys:
        return {
            "attention_bias": "qkv" if hf.get("attention_bias") else "none",
            "qk_norm": "head" if hf.get("use_qk_norm") else "none",
        }

    def write_attention(self, model: ModelConfig) -> Keys:
        return {
            "head_dim": model.head_size,
            "attention_bias": model.attention_bias != "none",
            "use_qk_norm": model.qk_norm != "none",
        }

    def read_moe(self, hf: HFConfig) -> Keys:
        return deepseek_v3.read_experts(hf) | deepseek_v3.read_router(hf)

    def write_moe(self, model: ModelConfig) -> Keys:
        return deepseek_v3.write_experts(model) | deepseek_v3.write_router(model)

    def placeholders(self, model: ModelConfig) -> dict[str, Shape]:
        return {} if model.shared_width else empty_shared_expert(model)


class Glm4MoeLite(DeepseekV3):
    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"
    aliases = ()
    defaults: ClassVar[Keys] = _DEFAULTS | {
        "max_position_embeddings": 202752,
        "num_key_value_heads": 20,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "q_lora_rank": 768,
        "rope_interleave": True,
    }

    def read_moe(self, hf: HFConfig) -> Keys:
        # transformers goes by mlp_layer_types, and not by first_k_dense_replace.
        types = hf.get("mlp_layer_types")
        dense = layers_of_type(types, "dense") if types else [0]
        return super().read_moe(hf) | {"first_dense_layers": 0, "dense_layers": dense}

    def write_moe(self, model: ModelConfig) -> Keys:
        sparse, layers = model.moe_layers, range(model.num_layers)
        types = ["sparse" if layer in sparse else "dense" for layer in layers]
        return super().write_moe(model) | {"mlp_layer_types": types}

    def export_notes(self, model: ModelConfig) -> Iterator[str]:
        if model.norm_eps == self.defaults["rms_norm_eps"]:
            yield "vLLM uses rms_norm_eps in MLA's inner norms, as it does for the published model."

    def as_served(self, model: ModelConfig) -> ModelConfig:
        if model.norm_eps == self.defaults["rms_norm_eps"]:
            return replace(model, norm_eps=deepseek_v3.LATENT_NORM_EPS)
        return model

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        yield from super().vllm_errors(model)
        if max(model.mlp_layers, default=-1) > min(model.moe_layers, default=model.num_layers):
            yield f"model.moe.dense_layers={model.mlp_layers} (vLLM takes only the first layers)"
