"""The base classes of the families.

A family subclasses `Family` if it is dense, or `MoEFamily`, and fills in what is particular to it:

    config.json -> our keys    read_attention, read_moe
    our config -> config.json  write_attention, write_moe
    tensor names               names, fused_tensor, placeholders
    a vision encoder           wrapper
    vLLM's departures          vllm_native, vllm_errors, convert_for_vllm

"Our keys" are dotted keys below `model`, such as `rope.theta`. A writer does not check that the
family can express the model: `registry.py` finds that out by reading back what was written.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from meshmoe.models.config import ModelConfig
from meshmoe.models.families import vision
from meshmoe.models.families.common_keys import COMMON_DEFAULTS, Keys, read_common, write_common
from meshmoe.models.families.hf_config import HFConfig, UnsupportedConfig, not_implemented
from meshmoe.models.families.rope_keys import read_rope, write_rope
from meshmoe.models.families.tensor_names import HFTensor, Shape, TensorNames, rope_order
from meshmoe.models.families.wrapper import Wrapper

_SET_BY_WRAPPER = "tie_word_embeddings", "quantization_config"
_ROTATED = tuple(f"attention.{name}." for name in ("q_proj", "k_proj", "q_norm", "k_norm"))


class Conversion(NamedTuple):
    """An equivalent form of a model, to be exported in its place."""

    model: ModelConfig
    row_orders: Mapping[str, Shape]
    """For tensors whose names end in a key, the order that `HFTensor.reordered` takes."""


class Family(ABC):
    """A Hugging Face `model_type`, expressed as settings of our decoder."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    """The class name that config.json gives under `architectures`."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """Other values of `model_type` or of `architectures` for the same model."""
    wrapper: ClassVar[Wrapper | None] = None
    has_text_class: ClassVar[bool] = True
    """Whether transformers can generate with the text model outside of its `wrapper`."""
    defaults: ClassVar[Keys] = {}
    """What transformers uses for keys that config.json leaves out, beyond the common defaults."""
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    """The values that the config's `layer_types` may hold."""
    spellings: ClassVar[Mapping[str, str]] = {}
    """The family's own names for keys that the base classes read and write."""
    partial_rope: ClassVar[bool] = False
    """Whether it honours `partial_rotary_factor`."""
    interleaved_rope: ClassVar[bool] = False
    """Whether RoPE pairs neighbouring elements in its GQA."""
    names: ClassVar[TensorNames] = TensorNames()
    transposes_experts: ClassVar[bool] = False
    """Whether the hub has the stacked experts transposed, and transformers reads either form."""
    has_router_bias: ClassVar[bool] = False
    """Whether its checkpoints always hold a router bias."""
    forces_tokenizer_class: ClassVar[bool] = False
    """Whether `AutoTokenizer` takes the family's tokenizer class, whatever the files declare."""
    stacks_adapters: ClassVar[bool] = False
    """Whether an exported adapter has the experts stacked, and not one by one."""
    vllm_stacks_adapters: ClassVar[bool] = False
    """Whether that is the form that vLLM expects."""
    vllm_native: ClassVar[bool] = False
    """Whether vLLM has model code for it. vLLM runs the other families through transformers."""
    vllm_ties_head: ClassVar[bool] = True
    """Whether that code honours `tie_word_embeddings`. If not, an export unties the head."""

    @property
    def encoder(self) -> vision.QwenEncoder | None:
        """The family's vision encoder, if we have that."""
        return self.wrapper.encoder if self.wrapper else None

    # From config.json to our keys.

    def read_config(self, config: Mapping[str, Any]) -> Keys:
        """Translate a config.json into our keys, and refuse any setting that we would miss."""
        try:
            hf = HFConfig(self.text_config(config), COMMON_DEFAULTS | self.defaults, self.spellings)
            hf.accept("model_type", "architectures", "router_aux_loss_coef", "aux_loss_alpha")
            keys = read_common(hf) | self.read_rope(hf)
            self.check_quantization(hf.get("quantization_config"))
            self._check_layer_types(hf)
            keys |= self.read_attention(hf) | self.read_feed_forward(hf)
            if self.encoder and self.has_encoder(config):
                keys |= self.encoder.read(config, hf)
        except (TypeError, AttributeError, ZeroDivisionError) as error:
            raise UnsupportedConfig(f"has a value of the wrong kind: {error}.") from None
        hf.refuse_unread_keys()
        return keys

    def text_config(self, config: Mapping[str, Any]) -> Keys:
        """Return the text model's config, which a multimodal model nests."""
        if not self.is_wrapped(config):
            return dict(config)
        outer = {key: config[key] for key in _SET_BY_WRAPPER if config.get(key) is not None}
        return dict(config.get("text_config") or {}) | outer

    def is_wrapped(self, config: Mapping[str, Any]) -> bool:
        """Return whether this is the config of the family's multimodal model."""
        return self.wrapper is not None and config.get("model_type") == self.wrapper.model_type

    def has_encoder(self, config: Mapping[str, Any]) -> bool:
        """Return whether this config has a vision encoder that we can load."""
        return bool(self.encoder and self.is_wrapped(config) and config.get("vision_config"))

    def read_rope(self, hf: HFConfig) -> Keys:
        """Return our keys below `model.rope`."""
        return read_rope(hf, partial=self.partial_rope, mrope=self.encoder is not None)

    def check_quantization(self, scheme: Mapping[str, Any] | None) -> None:
        """Refuse a `quantization_config` whose weights we cannot read."""
        if scheme and not (scheme.get("quant_method") == "fp8" and scheme.get("weight_block_size")):
            remedy = (
                "It reads floats, FP8 with a weight_block_size, and gpt-oss's MXFP4. Use the "
                "unquantised model."
            )
            raise not_implemented("quantization_config", scheme, remedy)

    @abstractmethod
    def read_attention(self, hf: HFConfig) -> Keys:
        """Return our keys for the family's attention: its bias, QK norm, window and so on."""

    def read_feed_forward(self, hf: HFConfig) -> Keys:
        """Return our keys for the dense layers and the experts."""
        return {"ffn_hidden_size": hf["intermediate_size"], "moe.num_experts": 0}

    def _check_layer_types(self, hf: HFConfig) -> None:
        types = hf.get("layer_types")
        if types and (len(types) != hf["num_hidden_layers"] or set(types) - set(self.layer_types)):
            remedy = f"It takes {' or '.join(self.layer_types)} for each layer."
            raise not_implemented("layer_types", types, remedy)

    # From our config to config.json.

    def write_config(self, model: ModelConfig, trained_length: int) -> Keys:
        """Return the config.json for `model`, in keys that transformers 4 and 5 both read."""
        text = self.write_text_config(model, trained_length)
        return self.wrapper.wrap(text, model, {}) if self.wrapper and model.vision else text

    def write_text_config(self, model: ModelConfig, trained_length: int) -> Keys:
        """Return the config.json for `model` without its vision encoder."""
        config = self.write_keys(model.without_mtp(), trained_length)
        if self.names.mtp is not None:
            config[self.names.mtp.config_key] = len(self.exported_mtp_layers(model))
        return {self.spellings.get(key, key): value for key, value in config.items()}

    def exported_mtp_layers(self, model: ModelConfig) -> range:
        """Return those of the model's MTP layers that the family has a place for."""
        mtp = self.names.mtp
        return model.mtp_layers[: 0 if mtp is None else mtp.max_layers]

    def mtp_copies(self, layers: Iterable[int]) -> dict[str, str]:
        """Map the names of these MTP layers' copies of the embedding and the head to ours."""
        copies = {} if self.names.mtp is None else self.names.mtp.copies
        return {name.format(layer=n): ours for n in layers for ours, name in copies.items()}

    def write_keys(self, model: ModelConfig, trained_length: int) -> Keys:
        """Return the config.json keys of a model without MTP layers, before `spellings` apply."""
        context = max(trained_length, model.max_position_embeddings or 0)
        if model.rope.scaling.kind == "yarn":
            context = max(context, round(_yarn_context(model)))
        return {
            "architectures": [self.architecture],
            "model_type": self.model_type,
            **write_common(model),
            "max_position_embeddings": context,
            **self.write_rope(model),
            "attention_dropout": 0.0,
            "use_cache": True,
            **self.write_attention(model),
        }

    def write_rope(self, model: ModelConfig) -> Keys:
        """Return the config.json keys that `read_rope` reads."""
        return write_rope(model, partial=self.partial_rope)

    @abstractmethod
    def write_attention(self, model: ModelConfig) -> Keys:
        """Return the config.json keys that `read_attention` reads, and `head_dim` if it has one."""

    def export_notes(self, model: ModelConfig) -> Iterator[str]:
        """Yield what a user should know about an export of `model` as this family."""
        yield from ()

    # Tensors.

    def locate(
        self, name: str, shape: Shape, model: ModelConfig, stored: Collection[str] = ()
    ) -> list[HFTensor]:
        """Return the Hugging Face tensors that hold our tensor `name`: see `TensorNames.locate`."""
        if name.startswith("vision."):
            return [vision.locate(name, shape, model.vision)]
        if not name.startswith("layers."):
            return self.names.locate(name, shape, model.num_layers, stored)
        _, number, rest = name.split(".", 2)
        layer = int(number)
        if located := self.fused_tensor(rest, shape, model, layer):
            prefix = self.names.layer(layer, model.num_layers, stored)
            located = [one._replace(name=f"{prefix}.{one.name}") for one in located]
        else:
            located = self.names.locate(name, shape, model.num_layers, stored)
        is_gqa = model.mixer(layer) == "attention" and not model.latent.kv_rank
        pairs_differ = self.interleaved_rope or 0 < model.rope.fraction < 1
        if is_gqa and pairs_differ and rest.startswith(_ROTATED):
            order = rope_order(model.head_size, model.rotary_dim, interleaved=self.interleaved_rope)
            return [one.reordered(order) for one in located]
        return located

    def as_stored(self, location: HFTensor, shapes: Mapping[str, Shape]) -> HFTensor:
        """Transpose a stack of experts as the hub does, unless `shapes` has it in another form."""
        if not (self.transposes_experts and location.their_index):
            return location
        experts, rows, columns = location.shape
        if rows == columns or shapes.get(location.name) == location.shape:
            return location
        return location._replace(shape=(experts, columns, rows), transposed=True)

    def fused_tensor(
        self, name: str, shape: Shape, model: ModelConfig, layer: int
    ) -> list[HFTensor] | None:
        """Locate a layer's tensor, if the family fuses it with others or gives it another shape.

        Both `name` and the names in the result are relative to the layer.
        """
        return None

    def placeholders(self, model: ModelConfig) -> dict[str, Shape]:
        """Return the tensors of a MoE layer that the family always has and `model` lacks.

        The names are ours, below `layers.N.moe`. An export writes them as zeros.
        """
        return {}

    def placeholder_tensors(
        self, model: ModelConfig, stored: Collection[str] = ()
    ) -> dict[str, Shape]:
        """Return all MoE layers' `placeholders` and missing router biases, under their names."""
        shapes = self.placeholders(model)
        if self.has_router_bias and not model.moe.router.has_bias:
            shapes["router.bias"] = (model.moe.num_experts,)
        return {
            one.name: one.shape
            for layer in model.moe_layers
            if layer < self.exported_mtp_layers(model).stop
            for name, shape in shapes.items()
            for one in self.locate(f"layers.{layer}.moe.{name}", shape, model, stored)
        }

    # vLLM. All of this comes from reading the source of vLLM 0.36.

    def vllm_errors(self, model: ModelConfig) -> Iterator[str]:
        """Yield each setting that vLLM would load as this family and then compute wrongly."""
        # vLLM uses its fused experts even for the families that it runs through transformers.
        if model.moe_layers and model.moe.activation != "silu":
            yield f"model.moe.activation={model.moe.activation} (vLLM's experts use silu)"
        yield from vision.vllm_errors(model.vision)

    def as_served(self, model: ModelConfig) -> ModelConfig:
        """Undo the settings that vLLM gets wrong for the published model too.

        A model that was loaded from this family is served as its original is, and is not refused.
        """
        return model

    def convert_for_vllm(self, model: ModelConfig) -> Conversion:
        """Return a form of `model` that vLLM and transformers both compute correctly."""
        return Conversion(
            model if self.vllm_ties_head else replace(model, tie_embeddings=False), {}
        )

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

    def read_feed_forward(self, hf: HFConfig) -> Keys:
        experts = hf.get(self.experts_key, "num_experts", "num_local_experts")
        moe = {
            "num_experts": hf[self.experts_key] if experts is None else experts,
            "top_k": hf["num_experts_per_tok"],
            "z_loss_weight": 0.0,
            **self.read_moe(hf),
        }
        moe_layers = _count_moe_layers(moe, hf["num_hidden_layers"])
        if not moe_layers:
            return super().read_feed_forward(hf)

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

    def write_keys(self, model: ModelConfig, trained_length: int) -> Keys:
        moe = model.moe
        config = super().write_keys(model, trained_length) | {
            self.experts_key: moe.num_experts or moe.top_k,
            "num_experts_per_tok": moe.top_k,
            "output_router_logits": False,
        }
        if self.has_aux_loss:
            config["router_aux_loss_coef"] = moe.balance_weight * len(model.moe_layers) / moe.top_k
        return config | self.write_moe(model)


def empty_shared_expert(model: ModelConfig) -> dict[str, Shape]:
    """Return the placeholders for a shared expert of width 0."""
    return {
        "shared.gate_proj.weight": (0, model.hidden_size),
        "shared.up_proj.weight": (0, model.hidden_size),
        "shared.down_proj.weight": (model.hidden_size, 0),
    }


def _yarn_context(model: ModelConfig) -> float:
    return (model.original_context_length or 0) * model.rope.scaling.factor


def _count_moe_layers(moe: Keys, num_layers: int) -> int:
    if not moe["num_experts"]:
        return 0
    layers = range(num_layers)[moe.get("first_dense_layers", 0) :]
    every, dense = moe.get("moe_every", 1), moe.get("dense_layers", [])
    return sum(1 for layer in layers if (layer + 1) % every == 0 and layer not in dense)
