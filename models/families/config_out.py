"""From a model's settings to a family's config.json, in keys that transformers 4 and 5 both read.

A family fits if reading back what is written for it gives a model that computes the same.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from meshmoe.models.config import ModelConfig
from meshmoe.models.config.attention import SCALING_KEYS
from meshmoe.models.families import families as known
from meshmoe.models.families import vllm
from meshmoe.models.families.config_in import read_config
from meshmoe.models.families.families import FAMILIES, Family


def write_config(model: ModelConfig, family: Family, trained_length: int) -> dict[str, Any]:
    scaling, lengths = model.rope.scaling, [trained_length, model.max_position_embeddings or 0]
    if scaling.kind == "yarn":
        lengths.append(round((model.unstretched_length or 0) * scaling.factor))
    config = {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.dense_width,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.key_value_heads,
        "hidden_act": model.moe.activation,
        "rms_norm_eps": model.norm_eps,
        "initializer_range": model.init_std,
        "tie_word_embeddings": model.tie_embeddings,
        "pad_token_id": model.pad_token_id,
        "max_position_embeddings": max(lengths),
        "rope_theta": model.rope.theta,
        "rope_scaling": _scaling(model),
        "attention_dropout": 0.0,
        "use_cache": True,
    }
    config |= _attention(model, family) | _windows(model, family)
    return config | (_experts(model, family) if family.experts_key else {})


def _scaling(model: ModelConfig) -> dict[str, Any] | None:
    if (scaling := model.rope.scaling).kind == "none":
        return None
    values = vars(scaling) | {"original_max_position_embeddings": model.unstretched_length}
    keys = {key: values[key] for key in SCALING_KEYS[scaling.kind] if values[key]}
    if keys.pop("truncate", scaling.kind != "yarn") is False:  # older readers do not know the key
        keys["truncate"] = False
    return {"rope_type": scaling.kind, "type": scaling.kind, **keys}


def _attention(model: ModelConfig, family: Family) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if family is known.QWEN2_MOE:
        keys["qkv_bias"] = model.attention_bias != "none"
    elif family not in (known.QWEN2, known.MIXTRAL):
        keys["attention_bias"] = model.attention_bias != "none"
    if family is known.DEEPSEEK_V3:
        return keys | {
            "num_key_value_heads": model.num_attention_heads,
            "kv_lora_rank": model.latent.kv_rank or 1,
            "q_lora_rank": model.latent.q_rank,
            "qk_rope_head_dim": model.rotated_size,
            "qk_nope_head_dim": model.head_size - model.rotated_size,
            "v_head_dim": model.value_size,
            "rope_interleave": model.latent.interleaved,
        }
    # OLMoE's norm is as wide as the stream, and Llama's config wants the heads to divide that.
    uneven = family is known.LLAMA and model.hidden_size % model.num_attention_heads
    return keys | ({} if family is known.OLMOE or uneven else {"head_dim": model.head_size})


def _windows(model: ModelConfig, family: Family) -> dict[str, Any]:
    slides = [model.window(layer) is not None for layer in range(model.num_layers)]
    window = model.sliding_window if any(slides) else None
    if not family.model_type.startswith("qwen"):
        return {"sliding_window": window} if family is known.MIXTRAL else {}
    keys: dict[str, Any] = {"use_sliding_window": any(slides), "sliding_window": window}
    keys["max_window_layers"] = [*slides, True].index(True)
    if window and family is not known.QWEN3_MOE:
        keys["layer_types"] = [f"{'sliding' if one else 'full'}_attention" for one in slides]
    return keys


def _experts(model: ModelConfig, family: Family) -> dict[str, Any]:
    moe, routed = model.moe, model.moe_layers
    keys: dict[Any, Any] = {
        family.experts_key: moe.num_experts or moe.top_k,
        "num_experts_per_tok": moe.top_k,
        "output_router_logits": False,
    }
    if family is not known.MIXTRAL:
        keys["norm_topk_prob"] = moe.renormalizes
    if family is known.DEEPSEEK_V3:
        return keys | {
            "moe_intermediate_size": model.expert_width,
            "first_k_dense_replace": routed[0] if routed else model.num_layers,
            "n_shared_experts": model.shared_width // model.expert_width,
            "n_group": moe.router.num_groups,
            "topk_group": moe.router.top_groups,
            "routed_scaling_factor": moe.router.scale,
            "aux_loss_alpha": moe.balance_weight,
            "moe_layer_freq": 1,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "num_nextn_predict_layers": 0,
        }
    keys["router_aux_loss_coef"] = moe.balance_weight * len(routed) / moe.top_k
    if family in (known.MIXTRAL, known.OLMOE):
        return keys | {"intermediate_size": model.expert_width}
    if family is known.QWEN2_MOE:
        keys["shared_expert_intermediate_size"] = model.shared_width
    return keys | {
        "moe_intermediate_size": model.expert_width,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer in range(model.num_layers) if layer not in routed],
    }


def _traits(model: ModelConfig, family: Family) -> dict[str, Any]:
    """What decides the logits and can differ after a round trip, by the key that a user knows."""
    moe, router, layers = model.moe, model.moe.router, range(model.num_layers)
    traits: dict[str, Any] = {
        "_target_": model._target_,
        "latent.kv_rank": model.latent.kv_rank,
        "num_query_groups": model.key_value_heads,
        "head_dim": model.head_size,
        "qk_norm": model.qk_norm,
        "attention_bias": model.attention_bias,
        "sliding_window": max(model.window(layer) or 0 for layer in layers) or None,
        "moe.gated": moe.gated,
        "moe.num_experts": moe.num_experts,
    }
    if traits["sliding_window"]:
        traits["sliding_layers"] = [layer for layer in layers if model.window(layer)]
    if not moe.num_experts:
        return traits
    return traits | {
        "moe.dense_layers": [layer for layer in layers if layer not in model.moe_layers],
        "moe.num_shared_experts": model.shared_width / model.expert_width,
        "moe.shared_expert_gate": moe.shared_expert_gate,
        "moe.router.renormalize": moe.renormalizes,
        "moe.router.bias": router.has_bias or family is known.DEEPSEEK_V3,  # written as zeros
        **{
            f"moe.router.{key}": getattr(router, key)
            for key in ("_target_", "score", "scale", "num_groups", "group_score", "force_balance")
        },
    }


def _built(section: Any, keys: Mapping[str, Any]) -> Any:
    changes = {key: value for key, value in keys.items() if "." not in key}
    for name in {key.partition(".")[0] for key in keys if "." in key}:
        own = {k.partition(".")[2]: value for k, value in keys.items() if k.startswith(f"{name}.")}
        changes[name] = _built(getattr(section, name), own)
    return dataclasses.replace(section, **changes)


def _in_the_way(model: ModelConfig, family: Family) -> list[str]:
    try:
        again = _built(ModelConfig(), read_config(write_config(model, family, 1)))
    except ValueError:  # the head size that it would take is odd
        return [f"model.head_dim={model.head_size}"]
    ours, theirs = _traits(model, family), _traits(again, family)

    def shown(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else json.dumps(value).strip('"')

    return [
        f"model.{key}={shown(value)} (it has {shown(theirs[key])})"
        for key, value in ours.items()
        if theirs.get(key, value) != value
    ]


def fitting_family(model: ModelConfig, source: str | None, *, for_vllm: bool = True) -> Family:
    """That of the `source` model_type, if it still fits."""
    families = sorted(FAMILIES.values(), key=lambda family: family.model_type != source)
    obstacles = [(family, _in_the_way(model, family)) for family in families]
    obstacles.sort(
        key=lambda pair: (bool(model.moe_layers) > bool(pair[0].experts_key), len(pair[1]))
    )
    fitting = [family for family, keys in obstacles if not keys]
    for family in fitting:
        if not (for_vllm and any(vllm.miscomputed(model, family))):
            return family
    if fitting:
        heading = f"vLLM would load this model as {fitting[0].model_type}, and compute it wrongly:"
        settings = (f"  {setting}" for setting in vllm.miscomputed(model, fitting[0]))
        escape = (
            "transformers computes it right. To export for that alone, add --transformers-only."
        )
        raise ValueError("\n".join([heading, *settings, escape]))
    lines = (f"  {family.model_type}: {', '.join(keys)}" for family, keys in obstacles[:2])
    heading = "No Hugging Face family computes what this model does. In the way, for the nearest:"
    raise ValueError("\n".join([heading, *lines]))
