"""Translates the vision encoder that Qwen3-VL and Qwen3.5 share: its config and its tensors.

Two tensors change their layout. Their patch embedding is a Conv3d, and ours is the same weight as a
matrix. The rows of their fused QKV projection are [3, heads, D], and ours are [heads, 3, D].
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from meshmoe.models.config import ModelConfig, VisionConfig
from meshmoe.models.config.vision import CHANNELS
from meshmoe.models.families.common_keys import ACTIVATIONS, Keys
from meshmoe.models.families.hf_config import HFConfig, not_implemented
from meshmoe.models.families.tensor_names import HFTensor, Shape

ROOT = "model.visual"

# Each of our sizes: its key in `vision_config`, and transformers' default.
_SIZES = {
    "num_layers": ("depth", 27),
    "hidden_size": ("hidden_size", 1152),
    "num_attention_heads": ("num_heads", 16),
    "ffn_hidden_size": ("intermediate_size", 4304),
    "patch_size": ("patch_size", 16),
    "temporal_patch_size": ("temporal_patch_size", 2),
    "merge_size": ("spatial_merge_size", 2),
    "num_position_embeddings": ("num_position_embeddings", 2304),
}
_DEFAULTS = dict(_SIZES.values()) | {"hidden_act": "gelu_pytorch_tanh", "out_hidden_size": 3584}
_ACTIVATIONS = {ACTIVATIONS[ours]: ours for ours in ("gelu_tanh", "gelu", "silu")}
_ROPE_THETA = 10000.0
_DEEPSTACK = "deepstack_visual_indexes"
_MODULES = {
    "patch_embed": "patch_embed.proj",
    "position_embed": "pos_embed.weight",
    "layers": "blocks",
    "deepstack": "deepstack_merger_list",
    "attention_norm": "norm1",
    "attention": "attn",
    "qkv_proj": "qkv",
    "o_proj": "proj",
    "ffn_norm": "norm2",
    "ffn": "mlp",
    "up_proj": "linear_fc1",
    "down_proj": "linear_fc2",
}


@dataclass(frozen=True)
class QwenEncoder:
    """A family's vision encoder. The fields are transformers' defaults for that family."""

    image_token_id: int
    mrope_section: tuple[int, int, int]
    deepstack_layers: tuple[int, ...] | None = None  # None: the family has no DeepStack

    def read(self, config: Mapping[str, Any], text: HFConfig) -> Keys:
        """Return our keys below `model.vision`, from a multimodal model's config.json."""
        hf = HFConfig(config["vision_config"], _DEFAULTS | {_DEEPSTACK: self.deepstack_layers})
        keys = {ours: hf[theirs] for ours, (theirs, _) in _SIZES.items()}
        hf.accept("model_type", "initializer_range")
        for key, value in (("in_channels", CHANNELS), ("out_hidden_size", text["hidden_size"])):
            if hf.get(key) not in (None, value):
                raise not_implemented(f"vision_config.{key}", hf[key], f"It needs {value}.")
        if (activation := hf["hidden_act"]) not in _ACTIVATIONS:
            remedy = f"It has {', '.join(_ACTIVATIONS)}."
            raise not_implemented("vision_config.hidden_act", activation, remedy)
        if self.deepstack_layers is not None:
            keys["deepstack_layers"] = list(hf[_DEEPSTACK])
        rope = HFConfig(hf.get("rope_parameters") or {}, {"rope_theta": _ROPE_THETA})
        rope.require("rope_type", "axial", "default")
        keys |= {
            "activation": _ACTIVATIONS[activation],
            "rope_theta": rope["rope_theta"],
            "mrope_section": self._read_mrope(text),
            "image_token_id": config.get("image_token_id", self.image_token_id),
        }
        rope.refuse_unread_keys("rope_parameters.")
        hf.refuse_unread_keys("vision_config.")
        return {f"vision.{key}": value for key, value in keys.items()}

    def _read_mrope(self, text: HFConfig) -> list[int]:
        section = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
        rope = text.get(section) or {}
        if rope.get("mrope_interleaved") is False:  # transformers interleaves all the same
            raise not_implemented(f"{section}.mrope_interleaved", False)
        return list(rope.get("mrope_section") or self.mrope_section)

    def write(self, model: ModelConfig) -> Keys:
        """Return the `vision_config` that `read` reads."""
        vision = model.vision
        config = {theirs: getattr(vision, ours) for ours, (theirs, _) in _SIZES.items()} | {
            "hidden_act": ACTIVATIONS[vision.activation],
            "in_channels": CHANNELS,
            "out_hidden_size": model.hidden_size,
            "initializer_range": model.init_std,
            _DEEPSTACK: [] if self.deepstack_layers is None else vision.deepstack_layers,
        }
        if vision.rope_theta != _ROPE_THETA:
            config["rope_parameters"] = {"rope_type": "axial", "rope_theta": vision.rope_theta}
        return config


def write_mrope(model: ModelConfig) -> Keys:
    """Return mRoPE's keys for the text model's `rope_scaling`.

    vLLM requires the sections to sum to the number of frequencies. Sections that do not are
    replaced by the counts of the frequencies that they do select.
    """
    count, section = model.rotary_dim // 2, model.vision.mrope_section
    if section is None or sum(section) != count:
        limits = section or (count,) * 3
        height, width = (min(limits[axis], len(range(axis, count, 3))) for axis in (1, 2))
        section = count - height - width, height, width
    return {"mrope_section": list(section), "mrope_interleaved": True}


def vllm_errors(vision: VisionConfig) -> Iterator[str]:
    """Yield each of the encoder's settings that vLLM would compute wrongly."""
    if vision.rope_theta != _ROPE_THETA:
        yield f"model.vision.rope_theta={vision.rope_theta:g} (vLLM uses {_ROPE_THETA:g})"


def locate(name: str, shape: Shape, vision: VisionConfig) -> HFTensor:
    """Return the Hugging Face tensor that holds our `vision.*` tensor."""
    theirs = ".".join([ROOT, *(_MODULES.get(part, part) for part in name.split(".")[1:])])
    if name.endswith("patch_embed.weight"):
        kernel = vision.temporal_patch_size, vision.patch_size, vision.patch_size
        return HFTensor(theirs, (shape[0], CHANNELS, *kernel))
    if ".qkv_proj." not in name:
        return HFTensor(theirs, shape)
    hidden, size = vision.hidden_size, vision.head_size
    starts = (part * hidden + head for head in range(0, hidden, size) for part in range(3))
    return HFTensor(theirs, shape, rows=[start + row for start in starts for row in range(size)])
