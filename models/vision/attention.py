"""The encoder's attention: every patch attends to all the patches of its own image."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.attention.rope import RopeTables
from meshmoe.models.config import KernelsConfig, VisionConfig
from meshmoe.models.kernels.rope import apply_rope
from meshmoe.models.layers.linear import Linear
from meshmoe.models.layers.module import Module, ParallelStyle
from meshmoe.models.vision.images import ImageBatch

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime, UlyssesGroup


_HEAD_MAJOR_PATCHES = 512  # from here on, the CPU's kernel is faster by more than the copies cost

# q, k and v [N, heads, D], their images, and `kernels.attention` -> [N, heads, D]
ImageAttention = Callable[[Tensor, Tensor, Tensor, ImageBatch, str], Tensor]


def rope_tables_2d(coordinates: Tensor, config: VisionConfig, dtype: torch.dtype) -> RopeTables:
    """Return cos and sin [1, N, 1, D]. Half of the frequencies encode the row, half the column."""
    half = config.head_size // 2
    exponents = torch.arange(0, half, 2, device=coordinates.device) / half
    angles = (coordinates[..., None] * (1.0 / config.rope_theta**exponents)).view(1, -1, 1, half)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def attend_within_images(q: Tensor, k: Tensor, v: Tensor, batch: ImageBatch, kernel: str) -> Tensor:
    """Attend without a mask inside each image, by whichever kernel SDPA chooses."""
    # Neighbours of one size share a call. It uses `split`: a slice gets a full-size gradient.
    runs = [(length, len(list(run))) for length, run in itertools.groupby(batch.lengths)]
    sizes, outs = [length * count for length, count in runs], []
    for (length, count), *qkv in zip(runs, *(x.split(sizes) for x in (q, k, v)), strict=True):
        run_q, run_k, run_v = (x.unflatten(0, (count, length)).transpose(1, 2) for x in qkv)
        if q.is_cpu and length >= _HEAD_MAJOR_PATCHES:
            run_q, run_k, run_v = (x.contiguous() for x in (run_q, run_k, run_v))
        out = F.scaled_dot_product_attention(run_q, run_k, run_v)
        outs.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(outs) if len(outs) > 1 else outs[0]


class VisionAttention(Module):
    """Multi-head attention with 2-D RoPE.

    The rows of `qkv_proj` are ordered [heads, 3, D], so a shard of them holds entire heads.
    """

    parallel_style = ParallelStyle(tensor="mixer", context="heads")

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        hidden, self.head_size = config.hidden_size, config.head_size
        self.qkv_proj = Linear(heads=3 * hidden, hidden=hidden, bias=True)
        self.o_proj = Linear(hidden=hidden, heads=hidden, bias=True)
        self.ulysses: UlyssesGroup | None = None
        self.core: ImageAttention = attend_within_images
        self.kernels = KernelsConfig()

    def bind_runtime(self, runtime: "Runtime") -> None:
        self.core, self.ulysses = runtime.image_attention, runtime.ulysses

    def forward(self, x: Tensor, batch: ImageBatch, rope: RopeTables) -> Tensor:
        """Map the local patches [1, N, H] to the same."""
        qkv = self.qkv_proj(x)
        if self.ulysses is not None:
            (qkv,) = self.ulysses.positions_to_heads([qkv])
        q, k, v = qkv.unflatten(-1, (-1, 3, self.head_size)).unbind(-2)
        # v is a view of the fused QKV output. Copy it, so that the pre-RoPE q and k can be freed.
        q, k, v = (x.squeeze(0) for x in (apply_rope(q, *rope), apply_rope(k, *rope), v.clone()))
        out = self.core(q, k, v, batch, self.kernels.attention).flatten(1)[None]
        if self.ulysses is not None:
            out = self.ulysses.heads_to_positions(out)
        return self.o_proj(out)
