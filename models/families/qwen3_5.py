"""Qwen3.5 (Qwen Team, 2026): Qwen3-Next's layers, with experts or dense.

On the hub they come with Qwen3-VL's vision encoder and mRoPE, but without DeepStack.
"""

from dataclasses import replace
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import qwen2_moe
from meshmoe.models.families.base import MoEFamily
from meshmoe.models.families.common_keys import Keys
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.qwen3_next import HYBRID_DEFAULTS, MTP_NAMES, QwenHybrid
from meshmoe.models.families.tensor_names import Shape
from meshmoe.models.families.vision import QwenEncoder
from meshmoe.models.families.wrapper import Wrapper

_ENCODER = QwenEncoder(image_token_id=248056, mrope_section=(11, 11, 10))


class Qwen35(QwenHybrid):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    wrapper = Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", _ENCODER)
    defaults: ClassVar[Keys] = HYBRID_DEFAULTS | {"num_key_value_heads": 4}
    forces_tokenizer_class = True
    names = replace(QwenHybrid.names, mtp=MTP_NAMES._replace(config_key="mtp_num_hidden_layers"))
    fused_projections: ClassVar = {
        "in_proj_qkv": ("q", "k", "v"),
        "in_proj_z": ("gate",),
        "in_proj_b": ("beta",),
        "in_proj_a": ("dt",),
    }
    fuses_by_key_head = False


class Qwen35Moe(Qwen35, MoEFamily):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    stacks_adapters = vllm_stacks_adapters = True
    wrapper = Wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", _ENCODER)
    defaults: ClassVar[Keys] = HYBRID_DEFAULTS | {
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.001,
    }

    def read_moe(self, hf: HFConfig) -> Keys:
        hf.require("norm_topk_prob", True)
        hf.require("decoder_sparse_step", 1)
        routed = {"ffn_hidden_size": hf["moe_intermediate_size"], "router.renormalize": True}
        return routed | qwen2_moe.read_shared_expert(hf)

    def write_moe(self, model: ModelConfig) -> Keys:
        return {"moe_intermediate_size": model.expert_width} | qwen2_moe.write_shared_expert(model)

    def placeholders(self, model: ModelConfig) -> dict[str, Shape]:
        return qwen2_moe.missing_shared_expert(model)
