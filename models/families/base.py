"""The base classes of the families, which handle the config keys that all of them share.

A family subclasses `Family` if it is dense, or `MoEFamily`, and fills in what is particular to it:

    config.json -> our keys    read_attention, read_moe
    our config -> config.json  write_attention, write_moe
    tensor names               names, placeholders
    vLLM's departures          vllm_native, vllm_errors, convert_for_vllm

"Our keys" are dotted keys below `model`, such as `rope.theta`. A writer does not check that the
family can express the model: `registry.py` finds that out by reading back what was written.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, get_args

from meshmoe.models.config import ModelConfig
from meshmoe.models.config.attention import SCALING_KEYS
from meshmoe.models.config.fields import MAX_LAYERS, ActivationName
from meshmoe.models.families.hf_config import HFConfig, UnsupportedConfig, not_implemented
from meshmoe.models.families.tensor_names import Shape, TensorNames

Keys = dict[str, Any]

_COMMON_DEFAULTS = {
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


class Conversion(NamedTuple):
    """An equivalent form of a model, to be exported in its place."""

    model: ModelConfig
    row_orders: Mapping[str, Shape]
    """For tensors whose names end in a key, the permutation of each consecutive group of rows."""


class Family(ABC):
    """A Hugging Face `model_type`, expressed as settings of our decoder."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    """The class name that config.json gives under `architectures`."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """Other values of `model_type` for the same architecture."""
    defaults: ClassVar[Keys] = {}
    """What transformers uses for keys that config.json leaves out, beyond the common defaults."""
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    """The values that the config's `layer_types` may hold."""
    names: ClassVar[TensorNames] = TensorNames()
    has_router_bias: ClassVar[bool] = False
    """Whether its checkpoints always hold a router bias."""
    vllm_native: ClassVar[bool] = False
    """Whether vLLM has model code for it. vLLM runs the other families through transformers."""

    # From config.json to our keys.

    def read_config(self, config: Mapping[str, Any]) -> Keys:
        """Translate a config.json into our keys, and refuse any setting that we would miss."""
        hf = HFConfig(config, _COMMON_DEFAULTS | self.defaults)
        hf.accept("model_type", "architectures", "router_aux_loss_coef", "aux_loss_alpha")
        try:
            keys = _read_common(hf) | _read_rope(hf)
            _check_quantization(hf)
            self._check_layer_types(hf)
            keys |= self.read_attention(hf) | self._read_feed_forward(hf)
        except (TypeError, AttributeError, ZeroDivisionError) as error:
            raise UnsupportedConfig(f"has a value of the wrong kind: {error}.") from None
        hf.refuse_unread_keys()
        return keys

    @abstractmethod
    def read_attention(self, hf: HFConfig) -> Keys:
        """Return our keys for the family's attention: its bias, QK norm, window and so on."""

    def _read_feed_forward(self, hf: HFConfig) -> Keys:
        return {"ffn_hidden_size": hf["intermediate_size"], "moe.num_experts": 0}

    def _check_layer_types(self, hf: HFConfig) -> None:
        types = hf.get("layer_types")
        if types and (len(types) != hf["num_hidden_layers"] or set(types) - set(self.layer_types)):
            remedy = f"It takes {' or '.join(self.layer_types)} for each layer."
            raise not_implemented("layer_types", types, remedy)

    # From our config to config.json.

    def write_config(self, model: ModelConfig, trained_length: int) -> Keys:
        """Return the config.json for `model`, in keys that transformers 4 and 5 both read."""
        context = max(trained_length, model.max_position_embeddings or 0)
        if model.rope.scaling.kind == "yarn":
            context = max(context, round(_yarn_context(model)))
        return {
            "architectures": [self.architecture],
            "model_type": self.model_type,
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
            "max_position_embeddings": context,
            "rope_theta": model.rope.theta,
            "rope_scaling": _write_rope_scaling(model),
            "attention_dropout": 0.0,
            "use_cache": True,
            **self.write_attention(model),
        }

    @abstractmethod
    def write_attention(self, model: ModelConfig) -> Keys:
        """Return the config.json keys that `read_attention` reads, and `head_dim` if it has one."""

    def export_notes(self, model: ModelConfig) -> Iterator[str]:
        """Yield what a user should know about an export of `model` as this family."""
        yield from ()

    # Tensors.

    def placeholders(self, model: ModelConfig) -> dict[str, Shape]:
        """Return the tensors of a MoE layer that the family always has and `model` lacks.

        The names are ours, below `layers.N.moe`. An export writes them as zeros.
        """
        return {}

    def placeholder_tensors(self, model: ModelConfig) -> dict[str, Shape]:
        """Return the `placeholders` of all MoE layers, under their Hugging Face names."""
        return {
            self.names.locate(f"layers.{layer}.moe.{name}", shape)[0].name: shape
            for layer in model.moe_layers
            for name, shape in self.placeholders(model).items()
        }

    # vLLM. All of this comes from reading the source of vLLM 0.36.

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        """Yield each setting that vLLM would load as this family and then compute wrongly."""
        # vLLM uses its fused experts even for the families that it runs through transformers.
        if model.moe_layers and model.moe.activation != "silu":
            yield f"model.moe.activation={model.moe.activation} (vLLM's experts use silu)"

    def convert_for_vllm(self, model: ModelConfig) -> Conversion:
        """Return a form of `model` that vLLM and transformers both compute correctly."""
        return Conversion(model, {})

    def vllm_max_context(self, model: ModelConfig) -> int | None:
        """Return the length of vLLM's YaRN table, which it indexes without a bounds check."""
        if self.vllm_native and model.rope.scaling.kind == "yarn":
            return math.ceil(_yarn_context(model))
        return None

    def vllm_refusal(self, model: ModelConfig) -> str | None:
        """Return a setting for which vLLM itself raises an error, if there is one."""
        if self.vllm_native and model.moe.activation != "silu":
            return f"model.moe.activation={model.moe.activation}"
        return None


class MoEFamily(Family):
    """A family whose layers, or some of them, have routed experts."""

    experts_key: ClassVar[str] = "num_experts"
    """The key for the number of experts, as the family's hub checkpoints spell it."""
    has_aux_loss: ClassVar[bool] = True
    """Whether transformers can add a load-balancing loss, weighted by `router_aux_loss_coef`."""

    @abstractmethod
    def read_moe(self, hf: HFConfig) -> Keys:
        """Return our keys below `model.moe`: the expert width, the router, the dense layers."""

    @abstractmethod
    def write_moe(self, model: ModelConfig) -> Keys:
        """Return the config.json keys that `read_moe` reads."""

    def _read_feed_forward(self, hf: HFConfig) -> Keys:
        experts = hf.get(self.experts_key, "num_experts", "num_local_experts")
        moe = {
            "num_experts": hf[self.experts_key] if experts is None else experts,
            "top_k": hf["num_experts_per_tok"],
            "z_loss_weight": 0.0,
            **self.read_moe(hf),
        }
        moe_layers = _count_moe_layers(moe, hf["num_hidden_layers"])
        if not moe_layers:
            return super()._read_feed_forward(hf)

        moe["balance_loss_weight"] = 0.0
        if self.has_aux_loss and hf.get("output_router_logits"):
            # transformers averages its auxiliary loss over the layers, and gets top_k at a uniform
            # load. Ours is summed over the layers, and is 1 at a uniform load.
            coefficient = hf.get("router_aux_loss_coef") or 0.0
            moe["balance_loss_weight"] = coefficient * moe["top_k"] / moe_layers

        keys = {f"moe.{key}": value for key, value in moe.items()}
        hf.accept("intermediate_size")
        if moe_layers < hf["num_hidden_layers"]:
            keys["ffn_hidden_size"] = hf["intermediate_size"]
        return keys

    def write_config(self, model: ModelConfig, trained_length: int) -> Keys:
        moe = model.moe
        config = super().write_config(model, trained_length) | {
            self.experts_key: moe.num_experts or moe.top_k,
            "num_experts_per_tok": moe.top_k,
            "output_router_logits": False,
        }
        if self.has_aux_loss:
            config["router_aux_loss_coef"] = moe.balance_weight * len(model.moe_layers) / moe.top_k
        return config | self.write_moe(model)


def read_attention_bias(hf: HFConfig) -> str:
    """Return our `attention_bias` for the usual flag, which covers all four projections."""
    return "all" if hf.get("attention_bias") else "none"


def sliding_window_keys(hf: HFConfig, window: int | None, layers: Iterable[int]) -> Keys:
    """Return our keys for a sliding window on these layers."""
    layers = list(layers)
    if not (window and layers):
        return {}
    on_all_layers = len(layers) == hf["num_hidden_layers"]
    return {"sliding_window": window, "sliding_layers": None if on_all_layers else layers}


def sliding_layers(model: ModelConfig) -> list[int]:
    """Return the layers of `model` that have a sliding window."""
    return [layer for layer in range(model.num_layers) if model.window(layer) is not None]


def empty_shared_expert(model: ModelConfig) -> dict[str, Shape]:
    """Return the placeholders for a shared expert of width 0."""
    return {
        "shared.gate_proj.weight": (0, model.hidden_size),
        "shared.up_proj.weight": (0, model.hidden_size),
        "shared.down_proj.weight": (model.hidden_size, 0),
    }


def _read_common(hf: HFConfig) -> Keys:
    if (layers := hf["num_hidden_layers"]) > MAX_LAYERS:
        raise UnsupportedConfig(f"has {layers:,} layers, and the limit is {MAX_LAYERS:,}.")
    keys = {
        "hidden_size": hf["hidden_size"],
        "num_layers": layers,
        "num_attention_heads": hf["num_attention_heads"],
        "num_query_groups": hf.get("num_key_value_heads"),
        "head_dim": hf.get("head_dim") or hf["hidden_size"] // hf["num_attention_heads"],
        "qk_norm": "none",
        "attention_bias": "none",
        "vocab_size": hf["vocab_size"],
        "max_position_embeddings": hf["max_position_embeddings"],
        "norm_eps": hf["rms_norm_eps"],
        "tie_embeddings": hf["tie_word_embeddings"],
        "init_std": hf.get("initializer_range") or 0.02,
    }
    if (pad := hf.get("pad_token_id")) is not None:
        keys["pad_token_id"] = pad + hf["vocab_size"] if pad < 0 else pad

    activation = "silu" if hf["hidden_act"] == "swish" else hf["hidden_act"]
    if activation not in (activations := get_args(ActivationName)):
        raise not_implemented("hidden_act", activation, f"It has {', '.join(activations)}.")
    return keys | {"moe.activation": activation}


def _check_quantization(hf: HFConfig) -> None:
    scheme = hf.get("quantization_config")
    if scheme and not (scheme.get("quant_method") == "fp8" and scheme.get("weight_block_size")):
        remedy = "It reads floats, and FP8 with a weight_block_size. Use the unquantised model."
        raise not_implemented("quantization_config", scheme, remedy)


def _read_rope(hf: HFConfig) -> Keys:
    """Read transformers 5's `rope_parameters`, or 4's `rope_theta` and `rope_scaling`."""
    v5, v4 = hf.get("rope_parameters") or {}, hf.get("rope_scaling")
    section = "rope_scaling" if v4 else "rope_parameters"
    rope, top_level_theta = HFConfig(v4 or v5, {}), hf.get("rope_theta")
    theta = rope.get("rope_theta") or v5.get("rope_theta") or top_level_theta

    kind = rope.get("rope_type", "type") or "default"
    if kind == "default":
        kind = "none"
    if kind not in SCALING_KEYS:
        raise not_implemented(f"{section}.rope_type", kind, "It has linear, llama3 and yarn.")
    scaling = {key: rope[key] for key in SCALING_KEYS[kind] if rope.get(key) is not None}
    if kind != "none" and "factor" not in scaling:
        scaling["factor"] = hf["max_position_embeddings"] / rope["original_max_position_embeddings"]
    rope.refuse_unread_keys(f"{section}.")
    keys = {"rope.theta": theta, "rope.scaling.kind": kind}
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _write_rope_scaling(model: ModelConfig) -> Keys | None:
    scaling = model.rope.scaling
    if scaling.kind == "none":
        return None
    values = vars(scaling) | {"original_max_position_embeddings": model.original_context_length}
    keys = {key: values[key] for key in SCALING_KEYS[scaling.kind] if values[key]}
    # Older readers do not know `truncate`, so it is written only when it is not the default.
    keys.pop("truncate", None)
    if scaling.kind == "yarn" and not scaling.truncate:
        keys["truncate"] = False
    return {"rope_type": scaling.kind, "type": scaling.kind, **keys}


def _yarn_context(model: ModelConfig) -> float:
    return (model.original_context_length or 0) * model.rope.scaling.factor


def _count_moe_layers(moe: Keys, num_layers: int) -> int:
    if not moe["num_experts"]:
        return 0
    layers = range(num_layers)[moe.get("first_dense_layers", 0) :]
    every, dense = moe.get("moe_every", 1), moe.get("dense_layers", [])
    return sum(1 for layer in layers if (layer + 1) % every == 0 and layer not in dense)
