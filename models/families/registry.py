"""Lists the families, and finds the one for a config.json or for an export.

A model can be exported as a family if it survives a round trip: we write the family's config for
it, read that back, and compare every setting that affects the logits. So no family has to list
what it cannot express.
"""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

from meshmoe.models.config import ModelConfig
from meshmoe.models.families.base import Family, Keys, MoEFamily, sliding_layers
from meshmoe.models.families.deepseek_v3 import DeepseekV3
from meshmoe.models.families.hf_config import UnsupportedConfig, without_keys
from meshmoe.models.families.llama import Llama
from meshmoe.models.families.mixtral import Mixtral
from meshmoe.models.families.olmoe import Olmoe
from meshmoe.models.families.qwen2 import Qwen2
from meshmoe.models.families.qwen2_moe import Qwen2Moe
from meshmoe.models.families.qwen3 import Qwen3
from meshmoe.models.families.qwen3_moe import Qwen3Moe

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
]


def family_of(config: Mapping[str, Any]) -> Family:
    """Return the family of a config.json."""
    model_type, architectures = config.get("model_type"), config.get("architectures")
    for family in FAMILIES:
        is_causal_lm = architectures in (None, [], [family.architecture])
        if is_causal_lm and model_type in (family.model_type, *family.aliases):
            return family
    raise UnsupportedConfig(
        f"has the model_type {json.dumps(model_type)} and the architectures "
        f"{json.dumps(architectures)}.\nmeshmoe reads the causal language models of: "
        f"{', '.join(family.model_type for family in FAMILIES)}."
    )


def read_config(config: Mapping[str, Any], ignored: Collection[str] = ()) -> Keys:
    """Translate a config.json, without its `ignored` keys, into dotted keys below `model`."""
    return family_of(config).read_config(without_keys(config, ignored))


def choose_family(model: ModelConfig, preferred: str | None, *, for_vllm: bool = True) -> Family:
    """Return the family to export `model` as: the `preferred` model_type, or the first that fits.

    With `for_vllm`, vLLM must compute it correctly too. If no family will do, the ValueError
    names the settings that prevent it.
    """
    mismatches = {family: _round_trip_mismatches(model, family) for family in FAMILIES}

    def distance(family: Family) -> tuple[bool, int, bool]:
        lacks_experts = bool(model.moe_layers) and not isinstance(family, MoEFamily)
        return lacks_experts, len(mismatches[family]), family.model_type != preferred

    nearest = sorted(FAMILIES, key=distance)
    fitting = [family for family in nearest if not mismatches[family]]
    for family in fitting:
        if not (for_vllm and any(family.vllm_errors(model))):
            return family

    if fitting:
        lines = [
            f"vLLM would load this model as {fitting[0].model_type}, and compute it wrongly:",
            *(f"  {setting}" for setting in fitting[0].vllm_errors(model)),
            "transformers computes it correctly. To export for that alone, add "
            "--transformers-only.",
        ]
    else:
        lines = [
            "No Hugging Face family computes what this model does. The nearest differ in:",
            *(f"  {one.model_type}: {', '.join(mismatches[one])}" for one in nearest[:2]),
        ]
    raise ValueError("\n".join(lines))


def _round_trip_mismatches(model: ModelConfig, family: Family) -> list[str]:
    """Describe each setting that changes when `model` is written as `family` and read back."""
    try:
        reloaded = _with_keys(ModelConfig(), family.read_config(family.write_config(model, 1)))
    except ValueError:  # the family would derive an odd head size, which RoPE cannot take
        return [f"model.head_dim={model.head_size}"]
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
    }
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
