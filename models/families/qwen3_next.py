"""Qwen3-Next (Qwen Team, 2025): Gated DeltaNet in most layers, and gated attention in the rest.

Its norms are zero-centred, RoPE covers a quarter of each head, and its experts are Qwen2-MoE's.
Qwen3.5 has the same layers, and builds on `QwenHybrid`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import qwen2_moe
from meshmoe.models.families.base import Family, MoEFamily
from meshmoe.models.families.common_keys import Keys, read_attention_bias, shortest_pattern
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.tensor_names import HFTensor, MtpNames, Shape, packed_rows

HYBRID_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_DELTA_NET_KEYS = {
    "num_key_heads": "linear_num_key_heads",
    "num_value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_kernel": "linear_conv_kernel_dim",
}
_MIXERS = {"linear_attention": "delta_net", "full_attention": "attention"}
# All its MTP layers would share one input projection, and ours each have their own.
MTP_NAMES = MtpNames(
    config_key="num_nextn_predict_layers",
    block="mtp.layers.{depth}",
    ends={
        "input.embedding_norm": "mtp.pre_fc_norm_embedding",
        "input.hidden_norm": "mtp.pre_fc_norm_hidden",
        "input.proj": "mtp.fc",
        "norm": "mtp.norm",
    },
    copies={},
    max_layers=1,
)


class QwenHybrid(Family):
    """The token mixers of Qwen3-Next and Qwen3.5."""

    layer_types = tuple(_MIXERS)
    partial_rope = True
    names = replace(qwen2_moe.Qwen2Moe.names, mtp=MTP_NAMES)
    vllm_native = True
    fused_projections: ClassVar[dict[str, tuple[str, ...]]]
    """Each of the delta-net's matrices, and our projections that it holds."""
    fuses_by_key_head: ClassVar[bool]
    """Whether such a matrix has all projections' rows for one key head, and then for the next."""

    def read_attention(self, hf: HFConfig) -> Keys:
        hf.require("attn_output_gate", True)
        hf.accept("mamba_ssm_dtype")  # the state is always kept in fp32
        interval, layers = hf["full_attention_interval"], range(1, hf["num_hidden_layers"] + 1)
        types = hf.get("layer_types") or [self.layer_types[n % interval == 0] for n in layers]
        mixers = shortest_pattern([_MIXERS[kind] for kind in types])
        if "delta_net" in mixers:  # transformers uses it after the convolution too
            hf.require("hidden_act", "silu", "swish")
        sizes = {f"delta_net.{ours}": hf[theirs] for ours, theirs in _DELTA_NET_KEYS.items()}
        return {
            "token_mixers": mixers,
            "norm": "zero_centered_rms",
            "qk_norm": "head",
            "attention_gate": True,
            "attention_bias": read_attention_bias(hf),
            **(sizes if "delta_net" in mixers else {}),
        }

    def write_attention(self, model: ModelConfig) -> Keys:
        is_attention = [model.mixer(n) == "attention" for n in range(model.num_layers)]
        config = {
            "head_dim": model.head_size,
            "attention_bias": model.attention_bias != "none",
            "attn_output_gate": True,
            "layer_types": [self.layer_types[full] for full in is_attention],
            **{theirs: getattr(model.delta_net, ours) for ours, theirs in _DELTA_NET_KEYS.items()},
        }
        if any(is_attention):  # llama.cpp goes by this, and not by layer_types
            config["full_attention_interval"] = is_attention.index(True) + 1
        return config

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        yield from super().vllm_errors(model)
        if model.attention_bias != "none":
            yield f"model.attention_bias={model.attention_bias} (vLLM drops every bias)"

    def fused_tensor(
        self, name: str, shape: Shape, model: ModelConfig, layer: int
    ) -> list[HFTensor] | None:
        if not name.startswith("attention."):
            return None
        name = name.removeprefix("attention.")
        if model.mixer(layer) == "delta_net":
            return [self._delta_net_tensor(name, shape, model)]
        module, _, attribute = name.partition(".")
        if module not in (parts := ("q_proj", "gate_proj")):
            return None
        # q_proj has each head's queries, and then its gates.
        rows = packed_rows([shape[0]] * 2, parts.index(module), model.num_attention_heads)
        return [HFTensor(f"self_attn.q_proj.{attribute}", (2 * shape[0], *shape[1:]), rows=rows)]

    def _delta_net_tensor(self, name: str, shape: Shape, model: ModelConfig) -> HFTensor:
        key_heads, heads, key_size, value_size, _ = model.delta_net.shape
        keys, values = key_heads * key_size, heads * value_size
        sizes = {"q": keys, "k": keys, "v": values, "gate": values, "beta": heads, "dt": heads}
        part, _, kind = name.removesuffix(".weight").partition("_")
        parts: tuple[str, ...]
        if kind == "conv":
            theirs, parts, groups = "conv1d", ("q", "k", "v"), 1
        elif kind == "proj" and part in sizes:
            theirs, parts = next(one for one in self.fused_projections.items() if part in one[1])
            groups = key_heads if self.fuses_by_key_head else 1
        else:
            return HFTensor(f"linear_attn.{name.replace('o_proj', 'out_proj')}", shape)
        counts = [sizes[one] for one in parts]
        rows = packed_rows(counts, parts.index(part), groups)
        return HFTensor(f"linear_attn.{theirs}.weight", (sum(counts), *shape[1:]), rows=rows)


class Qwen3Next(QwenHybrid, MoEFamily):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    defaults: ClassVar[Keys] = HYBRID_DEFAULTS | {
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "router_aux_loss_coef": 0.001,
    }
    fused_projections: ClassVar = {
        "in_proj_qkvz": ("q", "k", "v", "gate"),
        "in_proj_ba": ("beta", "dt"),
    }
    fuses_by_key_head = True
    vllm_ties_head = False

    def read_moe(self, hf: HFConfig) -> Keys:
        return qwen2_moe.read_routed_experts(hf) | qwen2_moe.read_shared_expert(hf)

    def write_moe(self, model: ModelConfig) -> Keys:
        return qwen2_moe.write_routed_experts(model) | qwen2_moe.write_shared_expert(model)

    def placeholders(self, model: ModelConfig) -> dict[str, Shape]:
        return qwen2_moe.missing_shared_expert(model)
