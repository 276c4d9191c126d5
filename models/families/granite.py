"""Granite 3 (IBM, 2024), dense or with experts: Llama or Mixtral with four constant multipliers."""

from collections.abc import Iterator
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Family, MoEFamily
from meshmoe.models.families.common_keys import Keys, read_attention_bias
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.tensor_names import TensorNames

_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention_scale": "attention_multiplier",
    "logit_divisor": "logits_scaling",
}


class Granite(Family):
    model_type = "granite"
    architecture = "GraniteForCausalLM"
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 2048,
        **dict.fromkeys(_MULTIPLIERS.values(), 1.0),
    }

    def read_attention(self, hf: HFConfig) -> Keys:
        multipliers = {ours: hf[theirs] for ours, theirs in _MULTIPLIERS.items()}
        return {"attention_bias": read_attention_bias(hf), **multipliers}

    def write_attention(self, model: ModelConfig) -> Keys:
        # There is no head_dim: other readers take the heads to add up to the hidden size.
        return {
            "attention_bias": model.attention_bias != "none",
            **{theirs: getattr(model, ours) for ours, theirs in _MULTIPLIERS.items()},
            "attention_multiplier": model.attention_scale or model.head_size**-0.5,
        }


class GraniteMoe(Granite, MoEFamily):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    stacks_adapters = True  # PEFT reads no other form
    defaults: ClassVar[Keys] = Granite.defaults | {
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    }
    experts_key = "num_local_experts"
    names = TensorNames(
        moe_module="block_sparse_moe",
        loaded_moe_module="block_sparse_moe",
        expert_matrices=(),
        stacked=(("{moe}.input_linear.weight", "{moe}.output_linear.weight"), *TensorNames.stacked),
        renamed={"moe.router.": ("{moe}.router.layer.", "{moe}.router.")},
    )

    def read_moe(self, hf: HFConfig) -> Keys:
        return {"ffn_hidden_size": hf["intermediate_size"], "router.renormalize": True}

    def write_moe(self, model: ModelConfig) -> Keys:
        return {"intermediate_size": model.expert_width}

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        yield from super().vllm_errors(model)
        if model.attention_bias != "none":
            yield f"model.attention_bias={model.attention_bias} (vLLM drops every bias)"
