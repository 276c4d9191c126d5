"""OLMoE (Muennighoff et al., 2024): experts in every layer, and one QK norm over all heads."""

from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import MoEFamily
from meshmoe.models.families.common_keys import Keys, read_attention_bias
from meshmoe.models.families.hf_config import HFConfig


class Olmoe(MoEFamily):
    model_type = "olmoe"
    architecture = "OlmoeForCausalLM"
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "pad_token_id": 1,
        "rms_norm_eps": 1e-5,
        "router_aux_loss_coef": 0.01,
    }

    def read_attention(self, hf: HFConfig) -> Keys:
        hf.accept("use_qk_norm")  # some configs repeat what the family always has
        return {"qk_norm": "all_heads", "attention_bias": read_attention_bias(hf)}

    def write_attention(self, model: ModelConfig) -> Keys:
        # There is no head_dim: the query norm has the hidden size, so the heads must add up to it.
        return {"attention_bias": model.attention_bias != "none"}

    def read_moe(self, hf: HFConfig) -> Keys:
        return {
            "ffn_hidden_size": hf["intermediate_size"],
            "router.renormalize": bool(hf.get("norm_topk_prob")),
        }

    def write_moe(self, model: ModelConfig) -> Keys:
        return {"intermediate_size": model.expert_width, "norm_topk_prob": model.moe.renormalizes}
