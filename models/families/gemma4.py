"""The text model of Gemma 4 (Google DeepMind, 2026), dense or with experts beside each MLP.

Most layers have a sliding window. The others have wider heads, RoPE on their highest frequencies
only, and often no value projection. The small models' per-layer embeddings and shared KV caches are
refused. On the hub it comes inside a multimodal model, whose other tensors an export carries over.
"""

from collections.abc import Iterator
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Family, MoEFamily
from meshmoe.models.families.common_keys import (
    Keys,
    layers_of_type,
    read_attention_bias,
    sliding_window_keys,
    window_layer_types,
)
from meshmoe.models.families.hf_config import HFConfig, not_implemented
from meshmoe.models.families.tensor_names import TensorNames
from meshmoe.models.families.wrapper import Wrapper

_FULL, _SLIDING = "full_attention", "sliding_attention"
_PERIOD = 6  # without layer_types, every sixth layer has full attention
_LARGE_MODELS = "It reads the models without this, such as Gemma 4 26B-A4B and 31B."


class Gemma4(MoEFamily):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    stacks_adapters = vllm_stacks_adapters = True
    wrapper = Wrapper("gemma4", "Gemma4ForConditionalGeneration")
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    spellings: ClassVar = {
        "hidden_act": "hidden_activation",
        "num_experts_per_tok": "top_k_experts",
    }
    layer_types = _FULL, _SLIDING
    has_aux_loss = False
    names = TensorNames(
        expert_matrices=(),
        stacked=(("experts.gate_up_proj", "experts.down_proj"),),
        renamed={
            "attention_post_norm.": "post_attention_layernorm.",
            "ffn_norm.": "pre_feedforward_layernorm.",
            "ffn_post_norm.": "post_feedforward_layernorm.",
            "dense_norm.": "post_feedforward_layernorm_1.",
            "moe.input_norm.": "pre_feedforward_layernorm_2.",
            "moe.output_norm.": "post_feedforward_layernorm_2.",
            "moe.router_norm.weight": "router.scale",
            "moe.router.": "router.proj.",
            "moe.router.expert_scale": "router.per_expert_scale",
            "layer_scale": "layer_scalar",
        },
    )

    def read_rope(self, hf: HFConfig) -> Keys:
        sliding, full = (
            HFConfig(hf["rope_parameters"].get(kind, {}), {}) for kind in (_SLIDING, _FULL)
        )
        sliding.require("rope_type", "default")
        full.require("rope_type", "proportional", "default")
        full.require("factor", 1)
        keys = {
            "rope.theta": sliding["rope_theta"],
            "full_attention.rope_theta": full["rope_theta"],
        }
        if full.get("rope_type") == "proportional":
            keys["full_attention.rope_fraction"] = full.get("partial_rotary_factor")
        sliding.refuse_unread_keys(f"rope_parameters.{_SLIDING}.")
        full.refuse_unread_keys(f"rope_parameters.{_FULL}.")
        return keys

    def write_rope(self, model: ModelConfig) -> Keys:
        given, theta = model.full_attention, model.rope.theta
        full = {"rope_type": "default", "rope_theta": given.rope_theta or theta}
        if given.rope_fraction is not None:
            full |= {"rope_type": "proportional", "partial_rotary_factor": given.rope_fraction}
        sliding = {"rope_type": "default", "rope_theta": theta}
        return {"rope_parameters": {_SLIDING: sliding, _FULL: full}}

    def read_attention(self, hf: HFConfig) -> Keys:
        for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
            if value := hf.get(key):
                raise not_implemented(key, value, _LARGE_MODELS)
        hf.accept("vocab_size_per_layer_input", "use_double_wide_mlp")  # they serve only those two
        hf.require("use_bidirectional_attention", "vision")  # text is causal all the same
        count = hf["num_hidden_layers"]
        types = hf.get("layer_types") or [
            _SLIDING if (n + 1) % _PERIOD else _FULL for n in range(count)
        ]
        types = [*types[:-1], _FULL]  # transformers insists on that
        return {
            "qk_norm": "head",
            "value_norm": True,
            "attention_scale": 1.0,
            "attention_bias": read_attention_bias(hf),
            "post_norms": True,
            "layer_scale": True,
            "embedding_scale": hf["hidden_size"] ** 0.5,
            "logit_softcap": hf.get("final_logit_softcapping"),
            **sliding_window_keys(hf, hf["sliding_window"], layers_of_type(types, _SLIDING)),
            **_read_full_attention(hf, layers_of_type(types, _FULL)),
        }

    def write_attention(self, model: ModelConfig) -> Keys:
        full = model.full_attention
        return {
            "head_dim": model.head_size,
            "global_head_dim": full.head_dim or model.head_size,
            "num_global_key_value_heads": full.num_query_groups,
            "attention_k_eq_v": full.keys_as_values,
            "attention_bias": model.attention_bias != "none",
            "sliding_window": model.sliding_window or self.defaults["sliding_window"],
            "layer_types": window_layer_types(model),
            "final_logit_softcapping": model.logit_softcap,
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
        }

    def read_feed_forward(self, hf: HFConfig) -> Keys:
        if hf.get("enable_moe_block"):
            return super().read_feed_forward(hf) | {"ffn_hidden_size": hf["intermediate_size"]}
        hf.accept("num_experts", "top_k_experts", "moe_intermediate_size")
        return Family.read_feed_forward(self, hf)

    def read_moe(self, hf: HFConfig) -> Keys:
        return {
            "ffn_hidden_size": hf["moe_intermediate_size"],
            "parallel_dense": True,
            "router.expert_scale": True,
            "router.renormalize": True,
        }

    def write_moe(self, model: ModelConfig) -> Keys:
        if not model.moe_layers:
            return {"enable_moe_block": False, "num_experts": None, "num_experts_per_tok": None}
        return {"enable_moe_block": True, "moe_intermediate_size": model.expert_width}

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        if model.moe_layers and model.moe.activation != "gelu_tanh":
            yield f"model.moe.activation={model.moe.activation} (vLLM's experts use gelu_tanh)"


def _read_full_attention(hf: HFConfig, layers: list[int]) -> Keys:
    """Read the sizes of the full-attention layers, given once or for each layer."""
    shared, kv_heads = bool(hf.get("attention_k_eq_v")), hf.get("num_global_key_value_heads")
    sizes = {"head_dim": hf["global_head_dim"], "num_key_value_heads": kv_heads if shared else None}
    if (by_layer := hf.get("per_layer_config")) is not None:
        given = {int(layer): values for layer, values in by_layer.items() if values}
        first = given.get(layers[0], {})
        if given != (dict.fromkeys(layers, first) if first else {}) or set(first) - set(sizes):
            remedy = "It takes one head_dim and num_key_value_heads for all full_attention layers."
            raise not_implemented("per_layer_config", by_layer, remedy)
        sizes = {key: first.get(key) for key in sizes}
    return {
        "full_attention.head_dim": sizes["head_dim"],
        "full_attention.num_query_groups": sizes["num_key_value_heads"],
        "full_attention.keys_as_values": shared,
    }
