"""Reads and writes the RoPE keys of a config.json, as transformers 4 and 5 spell them."""

from typing import Any

from meshmoe.models.config import ModelConfig
from meshmoe.models.config.attention import SCALING_KEYS
from meshmoe.models.families.hf_config import HFConfig, not_implemented

_KINDS = "none", "linear", "llama3", "yarn"


def read_rope(hf: HFConfig, *, partial: bool, mrope: bool = False) -> dict[str, Any]:
    """Read transformers 5's `rope_parameters`, or 4's `rope_theta` and `rope_scaling`.

    `partial` says whether the family honours `partial_rotary_factor`, and `mrope` whether it has a
    vision encoder, which reads mRoPE's keys.
    """
    v5, v4 = hf.get("rope_parameters") or {}, hf.get("rope_scaling")
    section = "rope_scaling" if v4 else "rope_parameters"
    rope, top_level_theta = HFConfig(v4 or v5, {}), hf.get("rope_theta")
    theta = rope.get("rope_theta") or v5.get("rope_theta") or top_level_theta

    kind = rope.get("rope_type", "type") or "default"
    if kind == "default":
        kind = "none"
    if kind not in _KINDS:
        raise not_implemented(f"{section}.rope_type", kind, "It has linear, llama3 and yarn.")
    scaling = {key: rope[key] for key in SCALING_KEYS[kind] if rope.get(key) is not None}
    if kind != "none" and "factor" not in scaling:
        scaling["factor"] = hf["max_position_embeddings"] / rope["original_max_position_embeddings"]
    keys = {"rope.theta": theta, "rope.scaling.kind": kind}
    if partial:
        key = "partial_rotary_factor"
        top_level_fraction = hf.get(key)
        keys["rope.fraction"] = rope.get(key) or v5.get(key) or top_level_fraction
    if partial or mrope:
        rope.accept("mrope_section", "mrope_interleaved")  # on text, mRoPE is RoPE
    rope.refuse_unread_keys(f"{section}.")
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def write_rope(model: ModelConfig, *, partial: bool) -> dict[str, Any]:
    """Return the keys that `read_rope` reads, in transformers 4's spelling, which 5 reads too."""
    keys = {"rope_theta": model.rope.theta, "rope_scaling": _write_scaling(model)}
    return keys | {"partial_rotary_factor": model.rope.fraction or 1.0} if partial else keys


def _write_scaling(model: ModelConfig) -> dict[str, Any] | None:
    scaling = model.rope.scaling
    if scaling.kind not in _KINDS[1:]:
        return None
    values = vars(scaling) | {"original_max_position_embeddings": model.original_context_length}
    keys = {key: values[key] for key in SCALING_KEYS[scaling.kind] if values[key]}
    # Older readers do not know `truncate`, so it is written only when it is not the default.
    keys.pop("truncate", None)
    if scaling.kind == "yarn" and not scaling.truncate:
        keys["truncate"] = False
    return {"rope_type": scaling.kind, "type": scaling.kind, **keys}
