"""Mixtral (Jiang et al., 2024): experts in every layer, and an optional window on all layers."""

from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import MoEFamily
from meshmoe.models.families.common_keys import Keys, sliding_layers, sliding_window_keys
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.tensor_names import TensorNames


class Mixtral(MoEFamily):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "router_aux_loss_coef": 0.001,
    }
    experts_key = "num_local_experts"
    names = TensorNames(moe_module="block_sparse_moe", expert_matrices=("w1", "w3", "w2"))
    vllm_native = True

    def read_attention(self, hf: HFConfig) -> Keys:
        return sliding_window_keys(hf, hf.get("sliding_window"), range(hf["num_hidden_layers"]))

    def write_attention(self, model: ModelConfig) -> Keys:
        window = model.sliding_window if sliding_layers(model) else None
        return {"head_dim": model.head_size, "sliding_window": window}

    def read_moe(self, hf: HFConfig) -> Keys:
        return {"ffn_hidden_size": hf["intermediate_size"], "router.renormalize": True}

    def write_moe(self, model: ModelConfig) -> Keys:
        return {"intermediate_size": model.expert_width}
