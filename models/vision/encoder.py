"""The vision encoder of Qwen3-VL (Bai et al., 2025): a ViT that takes images at their own size.

A merger turns each square of patches into one of the decoder's embeddings. With DeepStack (Meng et
al., 2024), further mergers read earlier layers, and the decoder adds those after its first layers.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meshmoe.models.attention.rope import RopeTables
from meshmoe.models.config import ModelConfig, VisionConfig
from meshmoe.models.kernels.activations import ACTIVATIONS
from meshmoe.models.layers.linear import Linear
from meshmoe.models.layers.module import Module, ParallelStyle
from meshmoe.models.layers.norms import LayerNorm
from meshmoe.models.vision.attention import VisionAttention, rope_tables_2d
from meshmoe.models.vision.images import Image, ImageBatch, ImageFeatures, token_indices

VISION = "vision"  # the encoder's name in a model
_NORM_EPS = 1e-6


def is_vision(name: str) -> bool:
    """Return whether this is the name of the encoder, or of a module or parameter in it."""
    return name.partition(".")[0] == VISION


def _normal(std: float, uniform: Tensor) -> Tensor:
    return std * math.sqrt(2) * torch.erfinv(2 * uniform - 1)


class VisionFeedForward(Module):
    """An MLP with biases and no gate."""

    parallel_style = ParallelStyle(tensor="mlp")

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.ffn_hidden_size
        self.activation = ACTIVATIONS[config.activation].forward
        self.up_proj = Linear(width=width, hidden=hidden, bias=True)
        self.down_proj = Linear(hidden=hidden, width=width, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.up_proj(x)))


class VisionBlock(Module):
    """A pre-norm transformer layer."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.attention_norm = LayerNorm(_NORM_EPS, hidden=config.hidden_size)
        self.attention = VisionAttention(config)
        self.ffn_norm = LayerNorm(_NORM_EPS, hidden=config.hidden_size)
        self.ffn = VisionFeedForward(config)

    def forward(self, x: Tensor, batch: ImageBatch, rope: RopeTables) -> Tensor:
        x = x + self.attention(self.attention_norm(x), batch, rope)
        return x + self.ffn(self.ffn_norm(x))


class Merger(Module):
    """Concatenates each token's patches, and projects them to the decoder's hidden size."""

    parallel_style = ParallelStyle(tensor="mlp")

    def __init__(self, config: VisionConfig, out_size: int, *, norms_tokens: bool) -> None:
        """Its norm is over a patch, or with `norms_tokens` over all of a token's patches."""
        super().__init__()
        self.merged_size = merged = config.merged_size
        self.norm_size = merged if norms_tokens else config.hidden_size
        self.norm = LayerNorm(_NORM_EPS, hidden=self.norm_size)
        self.up_proj = Linear(width=merged, hidden=merged, bias=True)
        self.down_proj = Linear(hidden=out_size, width=merged, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x.reshape(-1, self.norm_size)).view(-1, self.merged_size)
        return self.down_proj(F.gelu(self.up_proj(x)))


class VisionEncoder(Module):
    """Maps an `ImageBatch` to the features of its local tokens, [tokens, levels, H]."""

    position_embed: Tensor

    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.config = config = model.vision
        hidden, merger = config.hidden_size, partial(Merger, config, model.hidden_size)
        self.patch_embed = Linear(hidden=hidden, pixels=config.patch_values, bias=True)
        self.patch_embed.adaptable = False  # it is a convolution in transformers
        sizes = {"positions": config.num_position_embeddings, "hidden": hidden}
        self.declare("position_embed", sizes, draw=partial(_normal, model.init_std))
        self.layers = nn.ModuleList(VisionBlock(config) for _ in range(config.num_layers))
        self.deepstack = nn.ModuleList(merger(norms_tokens=True) for _ in config.deepstack_layers)
        self.merger = merger(norms_tokens=False)

    def forward(self, batch: ImageBatch, dtype: torch.dtype) -> Tensor:
        x = self.patch_embed(self._normalised(batch.pixels, dtype))
        x = torch.addmm(x, self._interpolation(batch).to(dtype), self.position_embed.to(dtype))
        x = x[None]
        rope, levels = rope_tables_2d(batch.coordinates, self.config, dtype), []
        mergers = dict(zip(self.config.deepstack_layers, self.deepstack, strict=True))
        for number, layer in enumerate(self.layers):
            x = layer(x, batch, rope)
            if number in mergers:
                levels.append(mergers[number](x))
        return torch.stack([self.merger(x), *levels], 1)

    def _normalised(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """Map uint8 [N, 3, P, P] to [N, 3 x frames x P x P]."""
        config = self.config
        channels = zip(pixels.unbind(1), config.image_mean, config.image_std, strict=True)
        scaled = [(values / 255).sub_(mean).div_(std).to(dtype) for values, mean, std in channels]
        frames = [channel for channel in scaled for _ in range(config.temporal_patch_size)]
        return torch.stack(frames, 1).flatten(1)

    def _interpolation(self, batch: ImageBatch) -> Tensor:
        """Return each patch's bilinear weights over the position embeddings, [N, positions].

        As a matmul, the interpolation has a deterministic backward pass, which a gather lacks.
        """
        side = math.isqrt(self.config.num_position_embeddings)
        cells = torch.arange(side, device=batch.fractions.device)
        weights = (1 - (batch.fractions[..., None] * (side - 1) - cells).abs()).clamp(min=0)
        return (weights[:, 0, :, None] * weights[:, 1, None, :]).flatten(1)

    def backward_layers(self) -> int | None:
        """Count the layers that a backward pass runs through, or return None if all is frozen."""
        trained = [name for name, weight in self.named_parameters() if weight.requires_grad]
        if not trained:
            return None
        if any(name.startswith(("patch_embed", "position_embed")) for name in trained):
            return len(self.layers)
        numbers = [int(name.split(".")[1]) for name in trained if name.startswith("layers.")]
        return len(self.layers) - min(numbers, default=len(self.layers))

    def features(
        self, images: Sequence[Image], seq_length: int, dtype: torch.dtype
    ) -> ImageFeatures:
        """Encode the images of full sequences in one process."""
        merge_size, device = self.config.merge_size, self.position_embed.device
        grids, patches = [image.grid for image in images], [image.patches for image in images]
        batch = ImageBatch(grids, patches, merge_size).moved(lambda tensor: tensor.to(device))
        indices = token_indices(images, seq_length, merge_size).to(device)
        return ImageFeatures(indices, self(batch, dtype))
