"""`VisionConfig`: the vision encoder, and how an image becomes its patches."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le

from meshmoe.models.config.fields import (
    MAX_LAYERS,
    Count,
    NonNegativeInt,
    Positive,
    Width,
    listed_divisors,
    refuse_unused,
    reported,
)

CHANNELS = 3


@dataclass(frozen=True)
class VisionConfig:
    """The [vision encoder](vision.md): the ViT of Qwen3-VL and Qwen3.5."""

    num_layers: Annotated[int, Ge(0), Le(MAX_LAYERS)] = 0
    """Layers of the encoder. 0: the model reads only text."""
    hidden_size: Width = 64
    """Size of a patch's hidden state."""
    num_attention_heads: Width = 4
    """Attention heads."""
    ffn_hidden_size: Width = 256
    """FFN width."""
    activation: Literal["gelu_tanh", "gelu", "silu"] = "gelu_tanh"
    """The FFN's activation."""
    patch_size: Annotated[int, Ge(1), Le(256)] = 16
    """A patch's side, in pixels."""
    temporal_patch_size: Annotated[int, Ge(1), Le(16)] = 2
    """Frames in a patch. An image is repeated this many times."""
    merge_size: Annotated[int, Ge(1), Le(16)] = 2
    """A square of patches with this side becomes one of the decoder's tokens."""
    num_position_embeddings: Annotated[int, Ge(1), Le(1 << 14)] = 64
    """Learnt position embeddings: a square grid, which is interpolated to each image's size."""
    rope_theta: Positive = 10000.0
    """Base of the encoder's 2-D RoPE."""
    deepstack_layers: list[NonNegativeInt] = field(default_factory=list)
    """DeepStack: the output of the i-th of these layers is added to that of decoder layer i."""
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    """mRoPE: how many of the decoder's RoPE frequencies encode time, height and width, interleaved.
    null: a third each."""
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    """Subtracted from the red, green and blue values, which run from 0 to 1."""
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    """Divides them after that."""
    image_token_id: NonNegativeInt | None = reported(None)
    """The token that stands for a part of an image. null: the data's."""
    min_pixels: Count | None = reported(None)
    """`generate` and an export enlarge an image to this area. Data with images replaces it with
    the value that it was prepared with."""
    max_pixels: Count | None = reported(None)
    """The same, for the area to which an image is reduced."""

    def __bool__(self) -> bool:
        return self.num_layers > 0

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def patch_values(self) -> int:
        """The inputs of the patch embedding."""
        return CHANNELS * self.temporal_patch_size * self.patch_size**2

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def merged_size(self) -> int:
        """The size of a token's patches, concatenated."""
        return self.hidden_size * self.patches_per_token

    @property
    def levels(self) -> int:
        """The features that the encoder gives a token: its embedding, and DeepStack's."""
        return 1 + len(self.deepstack_layers)

    def saved_values_in(self, backward_layers: int) -> int:
        """Return about how many activations are saved of a patch, for a backward pass this deep."""
        layers = backward_layers * (8 * self.hidden_size + 2 * self.ffn_hidden_size)
        inputs = self.patch_values + self.num_position_embeddings
        return layers + inputs + 4 * self.levels * self.hidden_size

    def __post_init__(self) -> None:
        if not self:
            refuse_unused(self, "model.vision", vars(self), "with model.vision.num_layers=0")
            return
        heads, hidden, layers = self.num_attention_heads, self.hidden_size, self.deepstack_layers
        if hidden % (4 * heads):
            fitting = f" Choose from {listed_divisors(hidden // 4)}." if hidden % 4 == 0 else ""
            raise ValueError(
                f"model.vision.num_attention_heads={heads} must divide model.vision.hidden_size="
                f"{hidden} into heads whose size is a multiple of 4, for 2-D RoPE.{fitting}"
            )
        if math.isqrt(count := self.num_position_embeddings) ** 2 != count:
            raise ValueError(f"model.vision.num_position_embeddings={count} is not a square.")
        if layers != sorted(set(layers)) or max(layers, default=0) >= self.num_layers:
            raise ValueError(
                f"model.vision.deepstack_layers={layers} must rise, and stay below "
                f"model.vision.num_layers={self.num_layers}."
            )
