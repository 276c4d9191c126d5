"""MiniMax-M2 (MiniMax, 2025): one QK norm over all heads, partial RoPE, and a sigmoid router."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import MoEFamily
from meshmoe.models.families.common_keys import Keys
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.mixtral import Mixtral


class MiniMaxM2(MoEFamily):
    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 196608,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_experts_per_tok": 8,
        "rope_theta": 5e6,
        "partial_rotary_factor": 1.0,
        "router_aux_loss_coef": 0.001,
    }
    partial_rope = True
    experts_key = "num_local_experts"
    has_router_bias = True
    names = replace(Mixtral.names, renamed={"moe.router.bias": "{moe}.e_score_correction_bias"})
    vllm_native = True
    vllm_ties_head = False

    def text_config(self, config: Mapping[str, Any]) -> Keys:
        values = dict(config)
        if rotated := values.pop("rotary_dim", None):
            size = values.get("head_dim") or self.defaults["head_dim"]
            values.setdefault("partial_rotary_factor", rotated / size)
        return values

    def read_attention(self, hf: HFConfig) -> Keys:
        # The published config repeats what the family always has.
        hf.require("attn_type_list", [1] * hf["num_hidden_layers"])
        hf.require("use_qk_norm", True)
        hf.require("qk_norm_type", "per_layer")
        hf.accept("layernorm_full_attention_beta", "layernorm_linear_attention_beta")
        hf.accept("layernorm_mlp_beta")
        return {"qk_norm": "all_heads"}

    def write_attention(self, model: ModelConfig) -> Keys:
        return {"head_dim": model.head_size, "rotary_dim": model.rotary_dim, "use_qk_norm": True}

    def read_moe(self, hf: HFConfig) -> Keys:
        hf.require("use_routing_bias", True)
        hf.accept("mlp_intermediate_size", "shared_moe_mode")  # of parts that it does not have
        return {
            "ffn_hidden_size": hf["intermediate_size"],
            "router.score": "sigmoid",
            "router.bias": True,
            "router.renormalize": True,
        }

    def write_moe(self, model: ModelConfig) -> Keys:
        router = {"scoring_func": "sigmoid", "use_routing_bias": True}
        return {"intermediate_size": model.expert_width, **router}
