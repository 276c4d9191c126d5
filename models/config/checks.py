"""Refuses a `ModelConfig` whose keys contradict each other, or would have no effect."""

from typing import TYPE_CHECKING

from meshmoe.models.config.fields import NoEffect, listed_divisors, refuse_unused

if TYPE_CHECKING:
    from meshmoe.models.config.model import ModelConfig


def check_model(model: "ModelConfig") -> None:
    """Raise a `ValueError` that names the first such key."""
    for key, needed in (
        ("arguments", "_target_"),
        ("revision", "path"),
        ("ignore_settings", "path"),
        ("sliding_layers", "sliding_window"),
    ):
        if getattr(model, needed) is None:
            refuse_unused(model, "model", [key], f"without model.{needed}")
    lists = {"sliding_layers": model.sliding_layers, "moe.dense_layers": model.moe.dense_layers}
    for key, layers in lists.items():
        if (last := max(layers or [0])) >= model.num_layers:
            raise ValueError(
                f"model.{key} has layer {last}, and the last is {model.num_layers - 1}."
            )
    if model.vocab_size and (model.pad_token_id or 0) >= model.vocab_size:
        raise ValueError(
            f"model.pad_token_id={model.pad_token_id} is past the vocabulary, {model.vocab_size}."
        )
    _check_mixers(model)
    _check_heads(model)
    _check_rope(model)
    _check_feed_forward(model)
    if (levels := len(model.vision.deepstack_layers)) > model.num_layers:
        raise ValueError(
            f"model.vision.deepstack_layers has {levels} entries, each for one decoder layer, and "
            f"model.num_layers={model.num_layers}."
        )


def _check_mixers(model: "ModelConfig") -> None:
    used = {model.mixer(layer) for layer in range(model.num_layers)}
    for mixer in sorted(set(model.token_mixers) - used):
        raise ValueError(
            f"model.num_layers={model.num_layers} ends before the first {mixer} of "
            f"model.token_mixers. Add layers, or give a shorter pattern."
        )
    for mixer in ("delta_net", "mamba"):
        if mixer not in used:
            section, reason = getattr(model, mixer), f"without {mixer} in model.token_mixers"
            refuse_unused(section, f"model.{mixer}", vars(section), reason)


def _check_heads(model: "ModelConfig") -> None:
    heads, full = model.num_attention_heads, model.full_attention
    if model.head_dim is None and model.hidden_size % heads:
        raise ValueError(
            f"model.num_attention_heads={heads} does not divide model.hidden_size="
            f"{model.hidden_size}. Change one of them, or set model.head_dim."
        )
    for section, groups in (
        ("model", model.num_query_groups),
        ("model.full_attention", full.num_query_groups),
    ):
        if heads % (groups or 1):
            raise ValueError(
                f"{section}.num_query_groups={groups} does not divide "
                f"model.num_attention_heads={heads}. Choose from {listed_divisors(heads)}."
            )
    if all(model.window(layer) for layer in model.attention_layers):
        reason = "where every attention layer has a window"
        refuse_unused(full, "model.full_attention", vars(full), reason)
    if not model.latent.kv_rank:
        return
    if model.key_value_heads != heads or model.qk_norm != "none":
        raise ValueError(
            "model.latent (MLA) has keys for every head, and already has norms. "
            "Add model.num_query_groups=null model.qk_norm=none."
        )
    reason = "with model.latent (MLA)"
    refuse_unused(model, "model", ["value_norm"], reason)
    refuse_unused(model.rope, "model.rope", ["fraction"], f"{reason}. Set model.latent.rope_dim")
    refuse_unused(full, "model.full_attention", vars(full), reason)


def _check_rope(model: "ModelConfig") -> None:
    scaling = model.rope.scaling
    for rotary, section in zip(model.rotaries, ("model", "model.full_attention"), strict=False):
        if rotary.size % 2 or not 0 < rotary.size <= max(model.head_size, rotary.spread):
            key, limit = "head_dim", ""
            if model.latent.kv_rank:
                key, limit = "latent.rope_dim", f", at most the head's {model.head_size}"
            raise ValueError(
                f"RoPE needs an even head size, and it is {rotary.size}. "
                f"Set {section}.{key} to an even number{limit}."
            )
        if scaling.kind == "yarn" and rotary.theta <= 1:
            raise ValueError("model.rope.scaling.kind=yarn needs a model.rope.theta above 1.")
        pairs, factors = rotary.rotated // 2, (scaling.short_factor, scaling.long_factor)
        if scaling.kind == "longrope" and {len(one) for one in factors} != {pairs}:
            raise ValueError(
                f"model.rope.scaling.short_factor and long_factor each need {pairs} numbers, one "
                "for each RoPE frequency."
            )
    if model.rope.fraction and (model.rotary_dim % 2 or not model.rotary_dim):
        raise ValueError(
            f"model.rope.fraction={model.rope.fraction:g} rotates {model.rotary_dim} of a head's "
            f"{model.head_size} elements, and RoPE rotates pairs. Choose one that gives an even "
            "number."
        )
    if not any(rotary.rotated for rotary in model.rotaries):
        refuse_unused(model.rope, "model.rope", ["theta", "scaling"], "with model.rope.fraction=0")
    if scaling.needs_original_length and model.original_context_length is None:
        raise ValueError(
            f"model.rope.scaling.kind={scaling.kind} needs the context length "
            "before scaling. Set model.rope.scaling.original_max_position_embeddings."
        )


def _check_feed_forward(model: "ModelConfig") -> None:
    moe, layers = model.moe, model.num_layers
    if model.ffn_hidden_size and model.expansion_ratio:
        raise ValueError(
            "model.ffn_hidden_size and model.expansion_ratio both give the width. "
            "Set one of them to null."
        )
    if model.single_sublayer and "none" not in model.token_mixers and moe.num_experts:
        raise ValueError(
            "model.single_sublayer=true leaves experts only to the layers that are `none` in "
            "model.token_mixers, and there is no such layer."
        )
    if moe.num_experts and min(model.moe_layers, default=layers) >= layers:
        raise ValueError(
            f"model.moe.first_dense_layers, dense_every and moe_every leave no MoE among "
            f"model.num_layers={layers}. For a dense model, set model.moe.num_experts=0."
        )
    if (moe.dense_every or 0) > layers:
        raise ValueError(
            f"model.moe.dense_every={moe.dense_every} makes none of model.num_layers={layers} "
            f"dense. Choose from 2 to {layers}, or null."
        )
    if model.upcycle and not moe.num_experts:
        raise ValueError("model.upcycle=true needs model.moe.num_experts, such as 8.")
    if model.upcycle and (moe.latent_size or moe.parallel_dense):
        key = "latent_size" if moe.latent_size else "parallel_dense"
        raise ValueError(
            f"model.upcycle=true makes experts that stand in for a dense layer, which those of "
            f"model.moe.{key} cannot. Leave that key unset."
        )
    sets_width = model.ffn_hidden_size or model.expansion_ratio
    if sets_width and moe.ffn_hidden_size and not model.mlp_layers and not model.upcycle:
        key = "ffn_hidden_size" if model.ffn_hidden_size else "expansion_ratio"
        raise NoEffect(
            f"model.{key}",
            "where no layer is dense, and the experts set their width. Add "
            "model.moe.ffn_hidden_size=null to make it theirs",
        )
