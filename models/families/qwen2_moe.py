"""Qwen2-MoE (Yang et al., 2024): Qwen2's attention, and experts beside a gated shared expert.

The later Qwen families share its keys for the experts, and import the functions below.
"""

from collections.abc import Iterator
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import qwen2
from meshmoe.models.families.base import MoEFamily, empty_shared_expert
from meshmoe.models.families.common_keys import Keys, sliding_layers
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.tensor_names import Shape, TensorNames

QWEN_MOE_DEFAULTS = qwen2.QWEN_DEFAULTS | {"decoder_sparse_step": 1, "router_aux_loss_coef": 0.001}


class Qwen2Moe(MoEFamily):
    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"
    defaults: ClassVar[Keys] = QWEN_MOE_DEFAULTS | {
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
        "qkv_bias": True,
    }
    layer_types = qwen2.QWEN_LAYER_TYPES
    names = TensorNames(
        renamed={
            "moe.shared.": "mlp.shared_expert.",
            "moe.shared.output_gate.": "mlp.shared_expert_gate.",
        }
    )

    def read_attention(self, hf: HFConfig) -> Keys:
        hf.accept("attention_bias")  # transformers reads qkv_bias instead
        bias = "qkv" if hf["qkv_bias"] else "none"
        return {"attention_bias": bias, **qwen2.read_window(hf, alternating=True)}

    def write_attention(self, model: ModelConfig) -> Keys:
        config = {"head_dim": model.head_size, "qkv_bias": model.attention_bias != "none"}
        return config | qwen2.write_window(model)

    def read_moe(self, hf: HFConfig) -> Keys:
        return read_routed_experts(hf) | read_shared_expert(hf)

    def write_moe(self, model: ModelConfig) -> Keys:
        return write_routed_experts(model) | write_shared_expert(model)

    def placeholders(self, model: ModelConfig) -> dict[str, Shape]:
        return missing_shared_expert(model)

    def export_notes(self, model: ModelConfig) -> Iterator[str]:
        if 0 < len(sliding_layers(model)) < model.num_layers:
            yield "Only some layers have a window, which needs transformers 5 in this family."


def read_shared_expert(hf: HFConfig) -> Keys:
    """Return our keys below `model.moe` for the gated shared expert."""
    if not (width := hf["shared_expert_intermediate_size"]):
        return {}
    return {"num_shared_experts": 1, "shared_ffn_hidden_size": width, "shared_expert_gate": True}


def write_shared_expert(model: ModelConfig) -> Keys:
    """Return the config.json keys that `read_shared_expert` reads."""
    return {"shared_expert_intermediate_size": model.shared_width}


def missing_shared_expert(model: ModelConfig) -> dict[str, Shape]:
    """Return the placeholders for a model without a shared expert."""
    if model.shared_width:
        return {}
    return empty_shared_expert(model) | {"shared.output_gate.weight": (1, model.hidden_size)}


def read_routed_experts(hf: HFConfig) -> Keys:
    """Return our keys below `model.moe` for the routed experts and the layers that have them."""
    dense_layers = hf.get("mlp_only_layers") or []
    return {
        "ffn_hidden_size": hf["moe_intermediate_size"],
        "router.renormalize": bool(hf.get("norm_topk_prob")),
        "moe_every": hf["decoder_sparse_step"],
        "dense_layers": [layer for layer in dense_layers if layer < hf["num_hidden_layers"]],
    }


def write_routed_experts(model: ModelConfig) -> Keys:
    """Return the config.json keys that `read_routed_experts` reads."""
    return {
        "moe_intermediate_size": model.expert_width,
        "norm_topk_prob": model.moe.renormalizes,
        "decoder_sparse_step": 1,
        "mlp_only_layers": sorted(set(range(model.num_layers)) - set(model.moe_layers)),
    }
