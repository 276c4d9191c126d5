"""DeepSeek-V3 (DeepSeek-AI, 2024), and Kimi K2, which has the same architecture.

It has multi-head latent attention (MLA), shared experts, dense first layers, and a sigmoid router
with group-limited top-k. A bias balances the experts' load in place of an auxiliary loss.
DeepSeek-V2 and GLM share its attention or its experts, and import the functions below.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from meshmoe.models.config import ModelConfig, RopeScaling
from meshmoe.models.families.base import Conversion, MoEFamily, empty_shared_expert
from meshmoe.models.families.common_keys import Keys, read_attention_bias
from meshmoe.models.families.hf_config import HFConfig
from meshmoe.models.families.tensor_names import MtpNames, Shape, TensorNames

LATENT_NORM_EPS = 1e-6  # of MLA's inner norms, here and in transformers. vLLM uses rms_norm_eps.
_LAYER = "model.layers.{layer}"
MTP_NAMES = MtpNames(
    config_key="num_nextn_predict_layers",
    block=_LAYER,
    ends={
        "input.embedding_norm": f"{_LAYER}.enorm",
        "input.hidden_norm": f"{_LAYER}.hnorm",
        "input.proj": f"{_LAYER}.eh_proj",
        "norm": f"{_LAYER}.shared_head.norm",
    },
    copies={
        "embed.weight": f"{_LAYER}.embed_tokens.weight",
        "head.weight": f"{_LAYER}.shared_head.head.weight",
    },
)


class DeepseekV3(MoEFamily):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    aliases: ClassVar[tuple[str, ...]] = ("kimi_k2",)
    defaults: ClassVar[Keys] = {
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 1536,
        "rope_interleave": True,
    }
    experts_key = "n_routed_experts"
    has_aux_loss = False
    has_router_bias = True
    names = TensorNames(
        renamed={
            "attention.q_a_norm.": "self_attn.q_a_layernorm.",
            "attention.kv_a_norm.": "self_attn.kv_a_layernorm.",
            "attention.kv_a_proj.": "self_attn.kv_a_proj_with_mqa.",
            "moe.router.bias": "mlp.gate.e_score_correction_bias",
        },
        mtp=MTP_NAMES,
    )
    vllm_native = True

    def read_attention(self, hf: HFConfig) -> Keys:
        return {
            "attention_bias": read_attention_bias(hf),
            "head_dim": hf["qk_nope_head_dim"] + hf["qk_rope_head_dim"],
            "latent.kv_rank": hf["kv_lora_rank"],
            "latent.q_rank": hf.get("q_lora_rank"),
            "latent.rope_dim": hf["qk_rope_head_dim"],
            "latent.value_dim": hf["v_head_dim"],
            "latent.interleaved": bool(hf.get("rope_interleave")),
        }

    def write_attention(self, model: ModelConfig) -> Keys:
        return {
            "attention_bias": model.attention_bias != "none",
            "num_key_value_heads": model.num_attention_heads,
            "kv_lora_rank": model.latent.kv_rank or 1,
            "q_lora_rank": model.latent.q_rank,
            "qk_rope_head_dim": model.rotary_dim,
            "qk_nope_head_dim": model.head_size - model.rotary_dim,
            "v_head_dim": model.value_size,
            "rope_interleave": model.latent.interleaved,
        }

    def read_moe(self, hf: HFConfig) -> Keys:
        return read_experts(hf) | read_router(hf)

    def write_moe(self, model: ModelConfig) -> Keys:
        return {
            **write_experts(model),
            **write_router(model),
            "aux_loss_alpha": model.moe.balance_weight,
            "moe_layer_freq": 1,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        }

    def placeholders(self, model: ModelConfig) -> dict[str, Shape]:
        return {} if model.shared_width else empty_shared_expert(model)

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        yield from super().vllm_errors(model)
        if model.attention_bias == "all":
            yield "model.attention_bias=all (vLLM drops every bias)"
        if model.norm_eps != LATENT_NORM_EPS:
            yield f"model.norm_eps={model.norm_eps:g} (vLLM uses it in MLA's inner norms too)"
        yield from _vllm_rope_errors(model.rope.scaling)

    def convert_for_vllm(self, model: ModelConfig) -> Conversion:
        """Interleave RoPE and untie the head, as vLLM assumes whatever the config says."""
        latent = replace(model.latent, interleaved=True)
        converted = replace(model, latent=latent, tie_embeddings=False)
        if model.latent.interleaved:
            return Conversion(converted, {})
        # Queries and keys get the same permutation, so no attention score changes.
        query = _interleaved_rows(model.head_size - model.rotary_dim, model.rotary_dim)
        key = _interleaved_rows(model.latent.kv_rank or 0, model.rotary_dim)
        orders = {".q_proj.weight": query, ".q_b_proj.weight": query, ".kv_a_proj.weight": key}
        return Conversion(converted, orders)


def read_experts(hf: HFConfig) -> Keys:
    """Return our keys below `model.moe` for the experts and the layers that have them."""
    return {
        "ffn_hidden_size": hf["moe_intermediate_size"],
        "first_dense_layers": hf.get("first_k_dense_replace") or 0,
        "num_shared_experts": hf.get("n_shared_experts") or 0,
    }


def write_experts(model: ModelConfig) -> Keys:
    """Return the config.json keys that `read_experts` reads."""
    return {
        "moe_intermediate_size": model.expert_width,
        "first_k_dense_replace": min(model.moe_layers, default=model.num_layers),
        "n_shared_experts": model.shared_width // model.expert_width,
    }


def read_router(hf: HFConfig) -> Keys:
    """Return our keys below `model.moe` for the sigmoid router with a bias."""
    return {
        "router.score": "sigmoid",
        "router.bias": True,
        "router.renormalize": bool(hf.get("norm_topk_prob")),
        "router.scale": hf["routed_scaling_factor"],
        **read_groups(hf),
    }


def read_groups(hf: HFConfig) -> Keys:
    """Return our keys below `model.moe` for group-limited routing, if it limits anything."""
    groups, top_groups = hf.get("n_group") or 1, hf.get("topk_group") or 1
    if top_groups >= groups:
        return {}
    return {"router.num_groups": groups, "router.top_groups": top_groups}


def write_router(model: ModelConfig) -> Keys:
    """Return the config.json keys that `read_router` reads."""
    return {
        "n_group": model.moe.router.num_groups,
        "topk_group": model.moe.router.top_groups,
        "norm_topk_prob": model.moe.renormalizes,
        "routed_scaling_factor": model.moe.router.scale,
    }


def _interleaved_rows(leading: int, rope_dim: int) -> Shape:
    """Return where each row goes when RoPE's pairs move from (i, i + half) to (2i, 2i + 1).

    The `leading` rows before them get no RoPE, and stay in place.
    """
    end = leading + rope_dim
    return (*range(leading), *range(leading, end, 2), *range(leading + 1, end, 2))


def _vllm_rope_errors(scaling: RopeScaling) -> Iterator[str]:
    key = "model.rope.scaling"
    if scaling.kind in ("linear", "llama3"):
        yield f"{key}.kind={scaling.kind} (vLLM treats any scaling as yarn)"
    if scaling.kind != "yarn":
        return
    if not scaling.truncate:
        yield f"{key}.truncate=false (vLLM truncates)"
    all_dim = scaling.gain(scaling.mscale_all_dim)
    same_amplitude = math.isclose(scaling.gain(scaling.mscale or 1) / all_dim, scaling.amplitude)
    # vLLM does not read attention_factor, except that at 1 it leaves the softmax scale alone.
    if scaling.attention_factor:
        if not same_amplitude or (scaling.attention_factor == 1 and all_dim != 1):
            yield f"{key}.attention_factor={scaling.attention_factor:g} (vLLM goes by mscale)"
    elif not same_amplitude:
        given = "mscale" if scaling.mscale else "mscale_all_dim"
        yield f"{key}.{given}={getattr(scaling, given):g} (vLLM applies it without its partner)"
