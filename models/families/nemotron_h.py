"""Nemotron-H and Nemotron 3 (NVIDIA, 2025): each layer is Mamba-2, attention, an MLP or experts.

It has no position embedding. Its MLPs and experts are ungated, with a squared ReLU, and the experts
may work in a narrower latent space. Its router is DeepSeek-V3's.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import deepseek_v3
from meshmoe.models.families.base import MoEFamily, empty_shared_expert
from meshmoe.models.families.common_keys import Keys, shortest_pattern
from meshmoe.models.families.hf_config import HFConfig, not_implemented
from meshmoe.models.families.tensor_names import HFTensor, Shape, TensorNames, packed_rows

_PATTERN = "hybrid_override_pattern"
_MIXERS = {"M": "mamba", "*": "attention", "-": "none", "E": "none"}
_LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
_LETTERS |= {"mamba": "M", "attention": "*"}
_MAMBA_KEYS = {
    "num_heads": "mamba_num_heads",
    "head_dim": "mamba_head_dim",
    "state_size": "ssm_state_size",
    "num_groups": "n_groups",
    "conv_kernel": "conv_kernel",
    "conv_bias": "use_conv_bias",
}
# Keys that transformers does not read, or reads only to initialise or to choose a kernel.
_UNUSED = (
    *("expand", "chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "num_logits_to_keep"),
    *("time_step_min", "time_step_max", "time_step_floor", "time_step_rank", "norm_eps"),
    *("rescale_prenorm_residual", "moe_shared_expert_overlap", "n_shared_experts"),
)


class NemotronH(MoEFamily):
    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    stacks_adapters = True  # PEFT reads no other form
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-5,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    spellings: ClassVar = {"hidden_act": "mlp_hidden_act", "rms_norm_eps": "layer_norm_epsilon"}
    experts_key = "n_routed_experts"
    has_aux_loss = False
    has_router_bias = True
    vllm_ties_head = False
    names = TensorNames(
        moe_module="mixer",
        expert_matrices=("up_proj", "down_proj"),
        stacked=(("mixer.experts.up_proj", "mixer.experts.down_proj"),),
        renamed={
            **dict.fromkeys(("attention_norm.", "ffn_norm."), "norm."),
            **dict.fromkeys(("attention.", "ffn."), "mixer."),
            "moe.router.bias": "mixer.gate.e_score_correction_bias",
            "moe.to_latent.": "mixer.fc1_latent_proj.",
            "moe.from_latent.": "mixer.fc2_latent_proj.",
        },
        roots=("backbone", "model"),
        embedding="embeddings",
        final_norm="norm_f",
    )

    def text_config(self, config: Mapping[str, Any]) -> Keys:
        """Spell the layers as the hub does, with a letter for each."""
        values = dict(config)
        if types := values.pop("layers_block_type", None):
            values[_PATTERN] = "".join(_LETTERS.get(kind, "?") for kind in types)
        if not (pattern := values.get(_PATTERN)) or set(pattern) - set(_MIXERS):
            key = "layers_block_type" if types else _PATTERN
            remedy = "It takes Mamba (M), attention (*), an MLP (-) or experts (E) for each layer."
            raise not_implemented(key, types or pattern, remedy)
        values.pop("pad_token_id", None)  # its embedding trains that row like any other
        return values | {"num_hidden_layers": len(pattern)}

    def read_rope(self, hf: HFConfig) -> Keys:
        hf.accept("rope_theta", "partial_rotary_factor")  # the published config has them unused
        return {"rope.fraction": 0.0}

    def write_rope(self, model: ModelConfig) -> Keys:
        return {}

    def read_attention(self, hf: HFConfig) -> Keys:
        hf.accept(*_UNUSED)
        hf.require("mamba_hidden_act", "silu")
        mixers = shortest_pattern([_MIXERS[letter] for letter in hf[_PATTERN]])
        low, high = map(_as_float, hf.get("time_step_limit") or (0.0, math.inf))
        mamba = {f"mamba.{ours}": hf[theirs] for ours, theirs in _MAMBA_KEYS.items()}
        mamba |= {"mamba.dt_min": low, "mamba.dt_max": high if math.isfinite(high) else None}
        keys = {"token_mixers": mixers, "single_sublayer": True, "moe.gated": False}
        return keys | mamba if "mamba" in mixers else keys

    def write_attention(self, model: ModelConfig) -> Keys:
        mamba, sparse = model.mamba, model.moe_layers
        letters = (
            {"attention": "*", "none": "E" if n in sparse else "-"}.get(model.mixer(n), "M")
            for n in range(model.num_layers)
        )
        config = {_PATTERN: "".join(letters), "head_dim": model.head_size}
        if mamba.dt_min or mamba.dt_max:
            config["time_step_limit"] = [mamba.dt_min, mamba.dt_max or math.inf]
        return config | {theirs: getattr(mamba, ours) for ours, theirs in _MAMBA_KEYS.items()}

    def read_feed_forward(self, hf: HFConfig) -> Keys:
        keys = super().read_feed_forward(hf)
        if "-" not in hf[_PATTERN] and "E" in hf[_PATTERN]:
            keys.pop("ffn_hidden_size", None)
        return keys

    def read_moe(self, hf: HFConfig) -> Keys:
        keys = {
            "ffn_hidden_size": hf["moe_intermediate_size"],
            "dense_layers": [n for n, letter in enumerate(hf[_PATTERN]) if letter != "E"],
            "latent_size": hf.get("moe_latent_size"),
            **deepseek_v3.read_router(hf),
        }
        if width := hf["moe_shared_expert_intermediate_size"]:
            keys |= {"num_shared_experts": 1, "shared_ffn_hidden_size": width}
        return keys

    def write_moe(self, model: ModelConfig) -> Keys:
        return {
            "moe_intermediate_size": model.expert_width,
            "moe_shared_expert_intermediate_size": model.shared_width,
            "n_shared_experts": int(model.shared_width > 0),
            "moe_latent_size": model.moe.latent_size,
            **deepseek_v3.write_router(model),
        }

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        if model.moe.activation != "relu2":
            yield f"model.moe.activation={model.moe.activation} (vLLM's MLPs use relu2)"
        if model.mamba.dt_min or model.mamba.dt_max:
            yield "model.mamba.dt_min and dt_max (vLLM does not clamp the step size)"

    def placeholders(self, model: ModelConfig) -> dict[str, Shape]:
        shapes = {} if model.shared_width else empty_shared_expert(model)
        shapes.pop("shared.gate_proj.weight", None)
        return shapes

    def fused_tensor(
        self, name: str, shape: Shape, model: ModelConfig, layer: int
    ) -> list[HFTensor] | None:
        if model.mixer(layer) != "mamba" or not name.startswith("attention."):
            return None
        module, _, attribute = name.removeprefix("attention.").partition(".")
        if module == "o_proj":
            return [HFTensor(f"mixer.out_proj.{attribute}", shape)]
        groups, heads, state_size, head_size, _ = model.mamba.shape
        states, inner = groups * state_size, heads * head_size
        # Mamba's z, x, B, C and dt.
        sizes = {"gate": inner, "v": inner, "k": states, "q": states, "dt": heads}
        part, _, kind = module.partition("_")
        if kind == "conv":
            del sizes["gate"], sizes["dt"]
        elif kind != "proj":
            return None
        rows = packed_rows(list(sizes.values()), list(sizes).index(part))
        theirs = f"mixer.{'conv1d' if kind == 'conv' else 'in_proj'}.{attribute}"
        return [HFTensor(theirs, (sum(sizes.values()), *shape[1:]), rows=rows)]


def _as_float(value: Any) -> float:
    """Read a number, which transformers 5 writes as {"__float__": "Infinity"} if it is infinite."""
    return math.inf if value == {"__float__": "Infinity"} else value + 0.0
