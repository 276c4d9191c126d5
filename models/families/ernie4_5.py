"""ERNIE 4.5 (Baidu, 2025), dense or with experts: interleaved RoPE, and a softmax router's bias."""

from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Family, MoEFamily
from meshmoe.models.families.common_keys import Keys
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.tensor_names import HFTensor, Shape

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}


class Ernie45(Family):
    model_type = "ernie4_5"
    architecture = "Ernie4_5ForCausalLM"
    defaults: ClassVar[Keys] = _DEFAULTS | {"num_key_value_heads": 2, "head_dim": 128}
    interleaved_rope = True

    def read_attention(self, hf: HFConfig) -> Keys:
        return {}

    def write_attention(self, model: ModelConfig) -> Keys:
        return {"head_dim": model.head_size, "use_bias": False}


class Ernie45Moe(Ernie45, MoEFamily):
    model_type = "ernie4_5_moe"
    architecture = "Ernie4_5_MoeForCausalLM"
    defaults: ClassVar[Keys] = _DEFAULTS | {
        "num_key_value_heads": 4,
        "num_experts_per_tok": 6,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
        "router_aux_loss_coef": 0.001,
    }
    spellings: ClassVar = {"num_experts_per_tok": "moe_k"}
    experts_key = "moe_num_experts"
    has_router_bias = True
    vllm_native = True

    def read_moe(self, hf: HFConfig) -> Keys:
        hf.accept("moe_norm_min", "moe_capacity")  # a guard against 0 / 0, and an unread key
        hf.require("moe_gate", "topk")
        hf.require("moe_use_aux_free", True)
        layers, last = hf["num_hidden_layers"], hf["moe_layer_end_index"]
        return {
            "ffn_hidden_size": hf["moe_intermediate_size"],
            "num_shared_experts": hf["moe_num_shared_experts"],
            "first_dense_layers": hf["moe_layer_start_index"],
            "moe_every": hf["moe_layer_interval"],
            "dense_layers": [] if last == -1 else list(range(last + 1, layers)),
            "router.bias": True,
            "router.renormalize": True,
        }

    def write_moe(self, model: ModelConfig) -> Keys:
        return {
            "moe_intermediate_size": model.expert_width,
            "moe_num_shared_experts": model.shared_width // model.expert_width,
            "moe_layer_start_index": min(model.moe_layers, default=model.num_layers),
            "moe_layer_end_index": max(model.moe_layers, default=-1),
            "moe_layer_interval": model.moe.moe_every,
        }

    def fused_tensor(
        self, name: str, shape: Shape, model: ModelConfig, layer: int
    ) -> list[HFTensor] | None:
        if name != "moe.router.bias":
            return None
        return [HFTensor("mlp.moe_statics.e_score_correction_bias", (1, *shape), their_index=(0,))]
