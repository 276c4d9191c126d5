"""From a config.json, as transformers 4 or 5 writes it, to the keys of `model`.

Every key is used, or known to change nothing, or refused by name.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, get_args

from meshmoe.models.config.attention import SCALING_KEYS
from meshmoe.models.config.fields import MOST_LAYERS, ActivationName
from meshmoe.models.families import families as known
from meshmoe.models.families.families import FAMILIES, Family

Keys = Iterator[tuple[str, Any]]

# Records, switches for inference, and values that follow from others.
_INERT = re.compile(
    r"_.*|.*_version|.*_token_id|unsloth.*|output_.*|(torch_)?dtype|use_cache|auto_map|return_dict"
    r"|pretraining_tp|ep_size|is_llama_config|transformers\.js_config|tokenizer_class|id2label"
    r"|label2id|gradient_checkpointing|max_(sequence_|new_|window_)?(length|tokens|layers)|top_[kp]"
    r"|(num_beam|num_return_).*|temperature|typical_p|do_sample|(length|repetition)_penalty"
    r"|tie_encoder_decoder|is_decoder|qk_head_dim|num_(nextn_predict|mtp)_layers|finetuned"
)
_ONLY_VALUES = {
    "partial_rotary_factor": 1,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "seq_aux": True,
    "is_causal": True,
}
_OUR_KEY = {"router_jitter_noise": "model.moe.router.jitter, which draws other noise"}
_SAME = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_attention_heads",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "rms_norm_eps": "norm_eps",
    "tie_word_embeddings": "tie_embeddings",
}
_SLIDES = {"full_attention": False, "sliding_attention": True}


class Unsupported(ValueError):
    """Its text follows the name of the file."""


class _Settings:
    """Remembers which keys have been asked for."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._values, self._defaults, self._asked = values, defaults, set[str]()

    def get(self, *aliases: str) -> Any:
        self._asked.update(aliases)
        given = (self._values[key] for key in aliases if key in self._values)
        return next(given, self._defaults.get(aliases[0]))

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise Unsupported(f"does not give {key}.")
        return value

    def refuse_the_rest(self, prefix: str = "") -> None:
        """A setting that is off changes nothing, unless it is usually on."""
        for key, value in self._values.items():
            harmless = key in self._asked or _INERT.fullmatch(key) or _ONLY_VALUES.get(key) == value
            if (value or (key in _ONLY_VALUES and value is not None)) and not harmless:
                raise _not_implemented(f"{prefix}{key}", value)


def _not_implemented(key: str, value: Any, instead: str = "") -> Unsupported:
    escape = f"To go on as if it were not there, add model.ignore_settings=[{key}]."
    if key in _OUR_KEY:
        escape += f" The nearest is {_OUR_KEY[key]}."
    return Unsupported(
        f"sets {key} to {json.dumps(value)[:200]}, which meshmoe does not implement.\n"
        + (instead or escape)
    )


def family_of(config: Mapping[str, Any]) -> Family:
    classes, model_type = config.get("architectures"), str(config.get("model_type"))
    family = FAMILIES.get(known.ALIASES.get(model_type, model_type))
    if family is None or classes not in (None, [], [family.architecture]):
        raise Unsupported(
            f"has the model_type {json.dumps(config.get('model_type'))} and the architectures "
            f"{json.dumps(classes)}.\nmeshmoe reads the causal language models of: "
            f"{', '.join(FAMILIES)}."
        )
    return family


def read_config(config: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
    """By dotted key, below `model`."""
    family = family_of(config)
    settings = _Settings(_without(config, ignored), family.defaults)
    settings.get("model_type", "architectures")
    sections = _whole, _positions, _attention, _windows, _feed_forward
    try:
        keys = {key: value for read in sections for key, value in read(settings, family)}
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise Unsupported(f"has a value of the wrong kind: {error}.") from None
    settings.refuse_the_rest()
    return keys


def _without(values: Mapping[str, Any], ignored: Collection[str], prefix: str = "") -> Any:
    return {
        key: _without(value, ignored, f"{key}.") if isinstance(value, dict) else value
        for key, value in values.items()
        if f"{prefix}{key}" not in ignored
    }


def _whole(settings: _Settings, family: Family) -> Keys:
    if (layers := settings["num_hidden_layers"]) > MOST_LAYERS:
        raise Unsupported(f"has {layers:,} layers, and the limit is {MOST_LAYERS:,}.")
    yield from ((ours, settings[theirs]) for theirs, ours in _SAME.items())
    yield "init_std", settings.get("initializer_range") or 0.02
    if (padding := settings.get("pad_token_id")) is not None:
        yield "pad_token_id", padding + settings["vocab_size"] * (padding < 0)
    activation = {"swish": "silu"}.get(settings["hidden_act"], settings["hidden_act"])
    if activation not in (activations := get_args(ActivationName)):
        raise _not_implemented("hidden_act", activation, f"It has {', '.join(activations)}.")
    yield "moe.activation", activation
    if (packing := settings.get("quantization_config")) and not (
        packing.get("quant_method") == "fp8" and packing.get("weight_block_size")
    ):
        instead = "It reads floats, and FP8 with a weight_block_size. Use the unquantised model."
        raise _not_implemented("quantization_config", packing, instead)


def _positions(settings: _Settings, family: Family) -> Keys:
    newer, older = settings.get("rope_parameters") or {}, settings.get("rope_scaling")
    name = "rope_scaling" if older else "rope_parameters"
    rope, theta = _Settings(older or newer, {}), settings.get("rope_theta")
    yield "rope.theta", rope.get("rope_theta") or newer.get("rope_theta") or theta
    kind = rope.get("rope_type", "type") or "default"
    if (kind := {"default": "none"}.get(kind, kind)) not in SCALING_KEYS:
        raise _not_implemented(f"{name}.rope_type", kind, "It has linear, llama3 and yarn.")
    yield "rope.scaling.kind", kind
    values = {key: value for key in SCALING_KEYS[kind] if (value := rope.get(key)) is not None}
    if kind != "none" and "factor" not in values:
        original = rope["original_max_position_embeddings"]
        values["factor"] = settings["max_position_embeddings"] / original
    yield from ((f"rope.scaling.{key}", value) for key, value in values.items())
    rope.refuse_the_rest(f"{name}.")


def _attention(settings: _Settings, family: Family) -> Keys:
    yield "qk_norm", family.qk_norm
    if family.qk_norm != "none":
        settings.get("use_qk_norm")  # some repeat what the family has anyway
    yield "num_query_groups", settings.get("num_key_value_heads")
    if family in (known.QWEN2, known.QWEN2_MOE):
        settings.get("attention_bias")  # some repeat what the family has anyway
        yield "attention_bias", "qkv" if family is known.QWEN2 or settings["qkv_bias"] else "none"
    else:
        biased = family is not known.MIXTRAL and settings.get("attention_bias")
        yield "attention_bias", "all" if biased else "none"
    size = settings.get("head_dim")
    if family is known.DEEPSEEK_V3:
        size = settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"]
        yield "latent.kv_rank", settings["kv_lora_rank"]
        yield "latent.q_rank", settings.get("q_lora_rank")
        yield "latent.rope_dim", settings["qk_rope_head_dim"]
        yield "latent.value_dim", settings["v_head_dim"]
        yield "latent.interleaved", bool(settings.get("rope_interleave"))
    yield "head_dim", size or settings["hidden_size"] // settings["num_attention_heads"]


def _windows(settings: _Settings, family: Family) -> Keys:
    qwen, layers = family.model_type.startswith("qwen"), range(settings["num_hidden_layers"])
    window = settings.get("sliding_window") if qwen or family is known.MIXTRAL else None
    if qwen and not settings.get("use_sliding_window"):
        window = None
    kinds, possible = settings.get("layer_types"), [*_SLIDES][: 2 if qwen else 1]
    if kinds and (len(kinds) != len(layers) or not set(kinds) <= set(possible)):
        raise _not_implemented(
            "layer_types", kinds, f"It takes {' or '.join(possible)} for each layer."
        )
    if family in (known.MIXTRAL, known.QWEN3_MOE) or not window:
        sliding = list(layers)
    elif kinds:
        sliding = [layer for layer in layers if _SLIDES[kinds[layer]]]
    elif family is known.QWEN2_MOE:
        sliding = list(layers[: settings["max_window_layers"] : 2])
    else:
        sliding = list(layers[settings["max_window_layers"] :])
    if window and sliding:
        yield "sliding_window", window
        yield "sliding_layers", sliding if len(sliding) < len(layers) else None


def _feed_forward(settings: _Settings, family: Family) -> Keys:
    layers, keys = range(settings["num_hidden_layers"]), {}
    if family.experts_key:
        keys = dict(_experts(settings, family))
    routed = [
        layer
        for layer in layers[keys.get("first_dense_layers", 0) :]
        if keys.get("num_experts")
        and (layer + 1) % keys.get("moe_every", 1) == 0
        and layer not in keys.get("dense_layers", [])
    ]
    if routed:
        keys["balance_loss_weight"] = _balance_weight(settings, family, len(routed))
    settings.get("router_aux_loss_coef", "aux_loss_alpha")
    settings.get("intermediate_size")
    if len(routed) < len(layers):
        yield "ffn_hidden_size", settings["intermediate_size"]
    yield from (
        (f"moe.{k}", value) for k, value in (keys if routed else {"num_experts": 0}).items()
    )


def _balance_weight(settings: _Settings, family: Family, moe_layers: int) -> float:
    """Return the weight for each layer at which our auxiliary loss is as large as transformers'.

    Theirs is a mean over layers, and is `top_k` at an even load. They add it only with
    `output_router_logits`, and never for DeepSeek-V3.
    """
    if family is known.DEEPSEEK_V3 or not settings.get("output_router_logits"):
        return 0.0
    coefficient = settings.get("router_aux_loss_coef") or 0.0
    return coefficient * settings["num_experts_per_tok"] / moe_layers


def _experts(settings: _Settings, family: Family) -> Keys:
    assert family.experts_key is not None
    if (count := settings.get(family.experts_key, "num_experts", "num_local_experts")) is None:
        count = settings[family.experts_key]
    yield "num_experts", count
    yield "top_k", settings["num_experts_per_tok"]
    yield "z_loss_weight", 0.0
    yield "router.renormalize", family is known.MIXTRAL or bool(settings.get("norm_topk_prob"))
    if family in (known.MIXTRAL, known.OLMOE):
        yield "ffn_hidden_size", settings["intermediate_size"]
        return
    yield "ffn_hidden_size", settings["moe_intermediate_size"]
    if family is known.DEEPSEEK_V3:
        yield "first_dense_layers", settings.get("first_k_dense_replace") or 0
        yield "num_shared_experts", settings.get("n_shared_experts") or 0
        yield from (("router.score", "sigmoid"), ("router.bias", True))
        yield "router.scale", settings["routed_scaling_factor"]
        groups, chosen = settings.get("n_group") or 1, settings.get("topk_group") or 1
        if chosen < groups:
            yield from (("router.num_groups", groups), ("router.top_groups", chosen))
        return
    yield "moe_every", settings["decoder_sparse_step"]
    dense = settings.get("mlp_only_layers") or []
    yield "dense_layers", [layer for layer in dense if layer < settings["num_hidden_layers"]]
    if family is known.QWEN2_MOE and (width := settings["shared_expert_intermediate_size"]):
        yield from (("num_shared_experts", 1), ("shared_expert_gate", True))
        yield "shared_ffn_hidden_size", width
