"""gpt-oss (OpenAI, 2025): attention sinks, a window on every other layer, and biases everywhere.

Its experts use a clamped GLU. They are stored stacked and transposed, with the columns of the gate
and the up-projection alternating, and on the hub in MXFP4.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import MoEFamily
from meshmoe.models.families.common_keys import (
    Keys,
    layers_of_type,
    read_attention_bias,
    sliding_layers,
    sliding_window_keys,
    window_layer_types,
)
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.tensor_names import HFTensor, Shape, TensorNames

_GLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(MoEFamily):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    stacks_adapters = vllm_stacks_adapters = True
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "attention_bias": True,
        "num_experts_per_tok": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "router_aux_loss_coef": 0.001,
    }
    layer_types = "full_attention", "sliding_attention"
    experts_key = "num_local_experts"
    names = TensorNames(
        renamed={
            "moe.router.": "mlp.router.",
            "moe.router.logit_bias": "mlp.router.bias",
            "moe.b_out": "mlp.experts.down_proj_bias",
        }
    )
    vllm_native = True
    vllm_ties_head = False

    def check_quantization(self, scheme: Mapping[str, Any] | None) -> None:
        if scheme and scheme.get("quant_method") != "mxfp4":
            super().check_quantization(scheme)

    def write_rope(self, model: ModelConfig) -> Keys:
        keys = super().write_rope(model)
        keys["rope_scaling"] = keys["rope_scaling"] or {"rope_type": "default"}  # null means YaRN
        return keys

    def read_attention(self, hf: HFConfig) -> Keys:
        hf.accept("initial_context_length")  # OpenAI's own code reads it
        types, every_other = hf.get("layer_types"), range(0, hf["num_hidden_layers"], 2)
        layers = layers_of_type(types, "sliding_attention") if types else every_other
        window = sliding_window_keys(hf, hf.get("sliding_window"), layers)
        return {"attention_sinks": True, "attention_bias": read_attention_bias(hf), **window}

    def write_attention(self, model: ModelConfig) -> Keys:
        return {
            "head_dim": model.head_size,
            "attention_bias": model.attention_bias != "none",
            "sliding_window": model.sliding_window or self.defaults["sliding_window"],
            "layer_types": window_layer_types(model),
        }

    def read_moe(self, hf: HFConfig) -> Keys:
        hf.accept("experts_per_token")
        for key, value in _GLU.items():
            hf.require(key, value)
        return {
            "ffn_hidden_size": hf["intermediate_size"],
            "activation": "clamped_swiglu",
            "expert_bias": True,
            "router.logit_bias": True,
            "router.renormalize": True,
        }

    def write_moe(self, model: ModelConfig) -> Keys:
        return {"intermediate_size": model.expert_width, **_GLU}

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        if sliding_layers(model) != list(range(0, model.num_layers, 2)):
            yield f"model.sliding_layers={model.sliding_layers} (vLLM takes the even layers)"
        if model.norm_eps != self.defaults["rms_norm_eps"]:
            yield f"model.norm_eps={model.norm_eps:g} (vLLM uses 1e-05)"
        if model.attention_bias != "all":
            yield f"model.attention_bias={model.attention_bias} (vLLM expects every bias)"

    def vllm_refusal(self, model: ModelConfig) -> str | None:
        kind = model.rope.scaling.kind
        return None if kind == "yarn" else f"model.rope.scaling.kind={kind}"

    def fused_tensor(
        self, name: str, shape: Shape, model: ModelConfig, layer: int
    ) -> list[HFTensor] | None:
        if not name.startswith("moe.experts."):
            return None
        experts = range(shape[0])
        if name.endswith("w_out"):
            stacked = shape[0], shape[2], shape[1]
            down = HFTensor("mlp.experts.down_proj", stacked, transposed=True)
            return [down._replace(our_index=(n,), their_index=(n,)) for n in experts]
        columns = 2 * shape[2]
        up = HFTensor("mlp.experts.gate_up_proj_bias", (shape[0], columns))
        if name.endswith("w_in"):
            stacked = shape[0], shape[3], columns
            up = HFTensor("mlp.experts.gate_up_proj", stacked, transposed=True)
        return [
            up._replace(our_index=(n, part), their_index=(n,), rows=range(part, columns, 2))
            for n in experts
            for part in (0, 1)
        ]
