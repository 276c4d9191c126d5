"""Lists the families, and finds the one for a config.json or for an export.

A model can be exported as a family if it survives a round trip: we write the family's config for
it, read that back, and compare every setting that affects the logits. So no family has to list
what it cannot express.
"""

import dataclasses
import json
import operator
from collections.abc import Collection, Mapping
from typing import Any

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Family, MoEFamily
from meshmoe.models.families.common_keys import Keys, shortest_pattern, sliding_layers
from meshmoe.models.families.deepseek_v2 import DeepseekV2
from meshmoe.models.families.deepseek_v3 import DeepseekV3
from meshmoe.models.families.ernie4_5 import Ernie45, Ernie45Moe
from meshmoe.models.families.gemma4 import Gemma4
from meshmoe.models.families.glm4_moe import Glm4Moe, Glm4MoeLite
from meshmoe.models.families.gpt_oss import GptOss
from meshmoe.models.families.granite import Granite, GraniteMoe
from meshmoe.models.families.hf_config import UnsupportedConfig, without_keys
from meshmoe.models.families.llama import Llama
from meshmoe.models.families.minimax_m2 import MiniMaxM2
from meshmoe.models.families.mistral import Mistral
from meshmoe.models.families.mixtral import Mixtral
from meshmoe.models.families.nemotron_h import NemotronH
from meshmoe.models.families.olmoe import Olmoe
from meshmoe.models.families.phimoe import Phimoe
from meshmoe.models.families.qwen2 import Qwen2
from meshmoe.models.families.qwen2_moe import Qwen2Moe
from meshmoe.models.families.qwen3 import Qwen3
from meshmoe.models.families.qwen3_5 import Qwen35, Qwen35Moe
from meshmoe.models.families.qwen3_moe import Qwen3Moe
from meshmoe.models.families.qwen3_next import Qwen3Next
from meshmoe.models.families.qwen3_vl_moe import Qwen3VLMoe
from meshmoe.models.families.vision import write_mrope

# An export takes the first family that fits, so a new one goes last.
FAMILIES: list[Family] = [
    Llama(),
    Qwen2(),
    Qwen3(),
    Mixtral(),
    Qwen3Moe(),
    Qwen2Moe(),
    Olmoe(),
    DeepseekV3(),
    Qwen35Moe(),
    Qwen35(),
    Qwen3Next(),
    GptOss(),
    Glm4Moe(),
    Glm4MoeLite(),
    Gemma4(),
    NemotronH(),
    DeepseekV2(),
    GraniteMoe(),
    Granite(),
    MiniMaxM2(),
    Ernie45Moe(),
    Ernie45(),
    Phimoe(),
    Mistral(),
    Qwen3VLMoe(),
]

_INDEXER = "sparse attention, in which a learnt indexer picks the keys that each query attends to"
# Families that we know and cannot train, each with what it needs.
_MISSING = {
    "deepseek_v4": f"{_INDEXER}, as well as hyper-connections and hash routing",
    **dict.fromkeys(("axk2", "deepseek_v32", "dots3_note", "glm5_next", "glm_moe_dsa"), _INDEXER),
    **dict.fromkeys(("hy_v4", "hy_v4_vl", "kolibri1_1", "minimax_m3_vl"), _INDEXER),
    **dict.fromkeys(("mistral_large4", "qwen4", "qwen4_exp", "qwen4_moe"), _INDEXER),
}
_TRAINING_KEYS = (
    *("router_aux_loss_coef", "aux_loss_alpha", "initializer_range", "pad_token_id"),
    "max_position_embeddings",
)
_PROCESSOR_SETTINGS = "image_mean", "image_std", "min_pixels", "max_pixels"
# Settings that affect the logits, of which most families have only the default.
_RARE_SETTINGS = (
    *("single_sublayer", "attention_gate", "attention_sinks", "value_norm", "norm", "post_norms"),
    *("layer_scale", "embedding_scale", "residual_scale", "logit_divisor", "logit_softcap"),
    *("head_bias", "rope.scaling.kind", "moe.activation", "moe.expert_bias", "moe.latent_size"),
    *("moe.parallel_dense", "moe.router.logit_bias", "moe.router.expert_scale"),
    *("moe.router.sparsemixer", "vision.deepstack_layers"),
)


def family_of(config: Mapping[str, Any]) -> Family:
    """Return the family of a config.json."""
    model_type, architectures = config.get("model_type"), config.get("architectures")
    for family in FAMILIES:
        is_causal_lm = architectures in (
            None,
            [],
            *([n] for n in (family.architecture, *family.aliases)),
        )
        if is_causal_lm and model_type in (family.model_type, *family.aliases):
            return family
        wrapper = family.wrapper
        has_head = wrapper and architectures in (None, [], [wrapper.architecture])
        if has_head and family.is_wrapped(config):
            return family
    if missing := _MISSING.get(str(model_type).removesuffix("_text")):
        raise UnsupportedConfig(f"is of the family {model_type}, and meshmoe lacks its {missing}.")
    names = [(family.wrapper or family).model_type for family in FAMILIES]
    raise UnsupportedConfig(
        f"has the model_type {json.dumps(model_type)} and the architectures "
        f"{json.dumps(architectures)}.\nmeshmoe reads the causal language models of: "
        f"{', '.join(names)}."
    )


def read_config(config: Mapping[str, Any], ignored: Collection[str] = ()) -> Keys:
    """Translate a config.json, without its `ignored` keys, into dotted keys below `model`."""
    nested = [f"text_config.{key}" for key in ignored]
    return family_of(config).read_config(without_keys(config, [*ignored, *nested]))


def choose_family(model: ModelConfig, preferred: str | None, *, for_vllm: bool = True) -> Family:
    """Return the family to export `model` as: the `preferred` model_type, or the first that fits.

    With `for_vllm`, vLLM must compute it correctly too. If no family will do, the ValueError
    names the settings that prevent it.
    """
    candidates = [
        family
        for family in FAMILIES
        if (family.encoder if model.vision else family.has_text_class)
        or (family.model_type == preferred and not model.vision)
    ]
    found = {family: _round_trip_mismatches(model.without_mtp(), family) for family in candidates}
    mismatches = {family: lines for family, lines in found.items() if lines is not None}

    def distance(family: Family) -> tuple[int, ...]:
        is_other_kind = bool(model.moe_layers) != isinstance(family, MoEFamily)
        lacks_experts = bool(model.moe_layers) and is_other_kind
        is_other, mtp_layers = family.model_type != preferred, family.exported_mtp_layers(model)
        return lacks_experts, len(mismatches[family]), is_other, -len(mtp_layers), is_other_kind

    def vllm_errors(family: Family) -> list[str]:
        is_source = family.model_type == preferred
        return list(family.vllm_errors(family.as_served(model) if is_source else model))

    nearest = sorted(mismatches, key=distance)
    fitting = [family for family in nearest if not mismatches[family]]
    for family in fitting:
        if not (for_vllm and vllm_errors(family)):
            return family

    if fitting:
        lines = [
            f"vLLM would load this model as {_name(fitting[0], model)}, and compute it wrongly:",
            *(f"  {setting}" for setting in vllm_errors(fitting[0])),
            "transformers computes it correctly. To export for that alone, add "
            "--transformers-only.",
        ]
    else:
        lines = [
            "No Hugging Face family computes what this model does. The nearest differ in:",
            *(f"  {_name(one, model)}: {', '.join(mismatches[one])}" for one in nearest[:2]),
        ]
    raise ValueError("\n".join(lines))


def _name(family: Family, model: ModelConfig) -> str:
    return (family.wrapper if family.wrapper and model.vision else family).model_type


def settings_changed_since(config: Mapping[str, Any], model: ModelConfig) -> list[str]:
    """Name the settings with which `model` computes other logits than this config.json's model."""
    family, model = family_of(config), model.without_mtp()
    original = _with_keys(ModelConfig(), read_config(config, model.ignore_settings))
    before, now = (family.write_text_config(one, 1) for one in (original, model))
    changed = [key for key in now if now[key] != before.get(key) and key not in _TRAINING_KEYS]
    if model.vision and not changed:
        before, now = (_encoder_settings(one) for one in (original, model))
        changed = [f"model.vision.{key}" for key in now if now[key] != before[key]]
    return changed or _round_trip_mismatches(model, family) or []


def _encoder_settings(model: ModelConfig) -> Keys:
    """Return the vision encoder's settings that config.json holds, and not the processor."""
    settings = vars(model.vision) | {"mrope_section": write_mrope(model)}
    return {key: value for key, value in settings.items() if key not in _PROCESSOR_SETTINGS}


def _round_trip_mismatches(model: ModelConfig, family: Family) -> list[str] | None:
    """Describe each setting that changes when `model` is written as `family` and read back.

    Return None if the family is so far from the model that what it writes is no model at all.
    """
    try:
        keys = family.read_config(family.write_config(model, 1))
        if keys["head_dim"] % 2 and not keys.get("latent.kv_rank"):  # derived, and RoPE refuses it
            return [f"model.head_dim={model.head_size}"]
        reloaded = _with_keys(ModelConfig(), keys)
    except ValueError:
        return None
    ours, theirs = _logit_settings(model, family), _logit_settings(reloaded, family)
    return [
        f"model.{key}={_format(value)} (it has {_format(theirs[key])})"
        for key, value in ours.items()
        if theirs.get(key, value) != value
    ]


def _logit_settings(model: ModelConfig, family: Family) -> Keys:
    """Return the settings that affect the logits and that some family cannot express.

    They are normalised, so that two spellings of the same model compare equal. A new model
    setting belongs here unless every family writes it.
    """
    moe, router, windowed = model.moe, model.moe.router, sliding_layers(model)
    settings: Keys = {
        "_target_": model._target_,
        "latent.kv_rank": model.latent.kv_rank,
        "num_query_groups": model.key_value_heads,
        "head_dim": model.head_size,
        "qk_norm": model.qk_norm,
        "attention_bias": model.attention_bias,
        "sliding_window": model.sliding_window if windowed else None,
        "moe.gated": moe.gated,
        "moe.num_experts": moe.num_experts,
        "token_mixers": shortest_pattern([model.mixer(n) for n in range(model.num_layers)]),
        "attention_scale": model.attention_scale,
        **{key: operator.attrgetter(key)(model) for key in _RARE_SETTINGS},
    }
    if model.latent.kv_rank:
        settings["latent.interleaved"] = model.latent.interleaved
    else:
        settings["rope.fraction"] = model.rotary_dim / model.head_size
    if model.attention_scale == model.head_size**-0.5 and not model.full_attention.head_dim:
        settings["attention_scale"] = None
    settings |= {f"full_attention.{key}": value for key, value in _full_attention(model).items()}
    if windowed:
        settings["sliding_layers"] = windowed
    if moe.num_experts:
        settings |= {
            "moe.dense_layers": sorted(set(range(model.num_layers)) - set(model.moe_layers)),
            "moe.num_shared_experts": model.shared_width / model.expert_width,
            "moe.shared_expert_gate": moe.shared_expert_gate,
            "moe.router.renormalize": moe.renormalizes,
            "moe.router.bias": router.has_bias or family.has_router_bias,  # written as zeros
        }
        for key in ("_target_", "score", "scale", "num_groups", "group_score", "force_balance"):
            settings[f"moe.router.{key}"] = getattr(router, key)
    return settings


def _full_attention(model: ModelConfig) -> Keys:
    """Return the settings of `model.full_attention`, with None for those that change nothing."""
    usual = {
        "head_dim": model.head_size,
        "num_query_groups": model.key_value_heads,
        "rope_theta": model.rope.theta,
        "rope_fraction": 1.0 if model.rope.fraction == 1 else None,
    }
    return {
        key: None if key in usual and value == usual[key] else value
        for key, value in vars(model.full_attention).items()
    }


def _with_keys(section: Any, keys: Mapping[str, Any]) -> Any:
    """Return a copy of a config dataclass with these dotted keys set."""
    changes: Keys = {}
    nested: dict[str, Keys] = {}
    for key, value in keys.items():
        name, _, rest = key.partition(".")
        if rest:
            nested.setdefault(name, {})[rest] = value
        else:
            changes[name] = value
    for name, inner in nested.items():
        changes[name] = _with_keys(getattr(section, name), inner)
    return dataclasses.replace(section, **changes)


def _format(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else json.dumps(value).strip('"')
