"""Phi-3.5-MoE (Abdin et al., 2024): Mixtral with LayerNorm, biases, LongRoPE and SparseMixer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.common_keys import Keys, read_attention_bias
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.mixtral import Mixtral

_ORIGINAL = "original_max_position_embeddings"
_FACTORS = "short_factor", "long_factor"


class Phimoe(Mixtral):
    model_type = "phimoe"
    architecture = "PhiMoEForCausalLM"  # as on the hub. vLLM and llama.cpp know no other spelling.
    stacks_adapters = True  # PEFT reads no other form
    aliases = ("PhimoeForCausalLM",)
    vllm_ties_head = False
    defaults: ClassVar[Keys] = Mixtral.defaults | {"router_jitter_noise": 0.01}
    names = replace(Mixtral.names, renamed={"moe.router.": ("{moe}.gate.", "{moe}.router.")})

    def read_rope(self, hf: HFConfig) -> Keys:
        hf.accept(_ORIGINAL)
        v5, v4 = hf.get("rope_parameters") or {}, hf.get("rope_scaling")
        rope = HFConfig(v4 or v5, {_ORIGINAL: hf.get(_ORIGINAL)})
        rope.require("rope_type", "longrope", "default")
        rope.require("type", "longrope", "default")
        if rope.get("rope_type", "type") != "longrope":
            return super().read_rope(hf)
        rope.require("long_mscale", rope["short_mscale"])
        rope.accept("factor")  # it would only set a default for the mscales
        top_level_theta = hf.get("rope_theta")
        keys = {
            "rope.theta": rope.get("rope_theta") or v5.get("rope_theta") or top_level_theta,
            "rope.scaling.kind": "longrope",
            "rope.scaling.attention_factor": rope["short_mscale"],
            **{f"rope.scaling.{key}": rope[key] for key in (_ORIGINAL, *_FACTORS)},
        }
        rope.refuse_unread_keys("rope_scaling." if v4 else "rope_parameters.")
        return keys

    def write_rope(self, model: ModelConfig) -> Keys:
        scaling, keys = model.rope.scaling, {"rope_theta": model.rope.theta, "rope_scaling": None}
        if scaling.kind != "longrope":
            return keys
        original = {_ORIGINAL: model.original_context_length}
        longrope = {
            **dict.fromkeys(("rope_type", "type"), "longrope"),
            **dict.fromkeys(("short_mscale", "long_mscale"), scaling.amplitude),
            **{key: getattr(scaling, key) for key in _FACTORS},
        }
        return keys | original | {"rope_scaling": longrope | original}

    def read_attention(self, hf: HFConfig) -> Keys:
        return super().read_attention(hf) | {
            "norm": "layer",
            "attention_bias": read_attention_bias(hf),
            "head_bias": bool(hf.get("lm_head_bias")),
        }

    def write_attention(self, model: ModelConfig) -> Keys:
        biases = {"attention_bias": model.attention_bias != "none", "lm_head_bias": model.head_bias}
        return super().write_attention(model) | biases

    def read_moe(self, hf: HFConfig) -> Keys:
        hf.require("num_experts_per_tok", 2)  # transformers takes two, whatever this says
        hf.accept("input_jitter_noise")  # noise for training, which the published config turns on
        margin = hf["router_jitter_noise"]
        return {"ffn_hidden_size": hf["intermediate_size"], "router.sparsemixer": margin}

    def write_moe(self, model: ModelConfig) -> Keys:
        margin = model.moe.router.sparsemixer or 0.0
        return super().write_moe(model) | {"router_jitter_noise": margin, "input_jitter_noise": 0.0}

    def export_notes(self, model: ModelConfig) -> Iterator[str]:
        if model.head_bias:
            yield "vLLM does not apply the head's bias, in this model as in the published one."

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        yield from super().vllm_errors(model)
        if (margin := model.moe.router.sparsemixer) != self.defaults["router_jitter_noise"]:
            yield f"model.moe.router.sparsemixer={margin} (vLLM uses 0.01)"
        if model.attention_bias != "all":
            yield f"model.attention_bias={model.attention_bias} (vLLM expects every bias)"
