"""DeepSeek-V2 (DeepSeek-AI, 2024): V3's MLA and experts, with a softmax router and no bias."""

from dataclasses import replace
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import deepseek_v3
from meshmoe.models.families.common_keys import Keys
from meshmoe.models.families.deepseek_v3 import DeepseekV3
from meshmoe.models.families.hf_config import HFConfig


class DeepseekV2(DeepseekV3):
    model_type = "deepseek_v2"
    architecture = "DeepseekV2ForCausalLM"
    aliases = ()
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 2048,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.0,
        "q_lora_rank": 1536,
        "topk_method": "greedy",
    }
    has_router_bias = False
    names = replace(DeepseekV3.names, mtp=None)

    def read_attention(self, hf: HFConfig) -> Keys:
        return super().read_attention(hf) | {"latent.interleaved": True}

    def read_moe(self, hf: HFConfig) -> Keys:
        hf.require("scoring_func", "softmax")
        hf.require("topk_method", "greedy", "group_limited_greedy")
        hf.require("norm_topk_prob", False)  # transformers ignores it, and other readers do not
        keys = deepseek_v3.read_experts(hf)
        keys |= {"router.renormalize": False, "router.scale": hf["routed_scaling_factor"]}
        groups = deepseek_v3.read_groups(hf)
        if groups and hf["topk_method"] == "group_limited_greedy":
            keys |= groups | {"router.group_score": "max"}
        return keys

    def write_moe(self, model: ModelConfig) -> Keys:
        method = "group_limited_greedy" if model.moe.router.num_groups > 1 else "greedy"
        router = {"scoring_func": "softmax", "topk_method": method, "norm_topk_prob": False}
        return super().write_moe(model) | router
