"""How optimizer state is stored: in fp32, in bf16, or in 8 bits (after Dettmers et al., 2022).

An 8-bit state has a bf16 scale for each block of 16 elements of the last dimension, which is the
block's largest magnitude. So a block is the same in every layout. The codes are companded, to
resolve elements far below the largest:

    first moment, momentum    int8     value = sign x scale x (code / 127)^2
    second moment             uint8    value = scale x (code / 255)^4

A second moment that is not zero never rounds to zero, since the update divides by it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshmoe.trainer.config.train import STATE_BLOCK, OptimizerConfig
from meshmoe.trainer.optim.rounding import NEAREST, round_to_bf16

MIN_SCALE = 2.0**-90  # so that no decoded value is subnormal
_CHUNK = 1 << 22  # elements converted at a time, which bounds the temporaries
_SECOND_MOMENT = "exp_avg_sq"


class Stored(NamedTuple):
    """A tensor as the optimizer keeps it: plain values, or 8-bit codes with their flat scales."""

    values: Tensor
    scales: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.values] if self.scales is None else [self.values, self.scales]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def span(self, start: int, stop: int) -> "Stored":
        """Return a view of these flat elements, which are whole blocks."""
        blocks = slice(start // STATE_BLOCK, stop // STATE_BLOCK)
        scales = None if self.scales is None else self.scales[blocks]
        return Stored(self.values.view(-1)[start:stop], scales)

    def decode(self) -> Tensor:
        """Return the values in fp32. Values that are stored in fp32 are not copied."""
        if self.scales is None:
            return self.values.float()
        out = torch.empty_like(self.values, dtype=torch.float32)
        top = _expand(_top_code(self.values), self.values)
        for start in range(0, out.numel(), _CHUNK):
            codes, scales = self.span(start, start + _CHUNK).tensors
            levels = _expand(codes.view(-1, STATE_BLOCK).float(), codes)
            units = scales.float()[:, None] * (1 / top)
            out.view(-1)[start : start + _CHUNK] = (levels * units).flatten()
        return out

    def encoded(self, x: Tensor, noise: Tensor) -> "Stored":
        """Return flat fp32 values in this tensor's format, rounded by 32 bits of noise each."""
        if self.values.dtype == torch.float32:
            return Stored(x)
        if self.scales is None:
            return Stored(round_to_bf16(x, noise >> 16))
        return _encode_blocks(x.view(-1, STATE_BLOCK), noise.view(-1, STATE_BLOCK), self.values)

    def load(self, x: Tensor) -> None:
        """Store fp32 values, rounded to the nearest. What `decode` gave is stored unchanged."""
        for start in range(0, x.numel(), _CHUNK):
            target = self.span(start, start + _CHUNK)
            chunk = x.view(-1)[start : start + _CHUNK]
            nearest = torch.full_like(chunk, NEAREST, dtype=torch.int64)
            sources = target.encoded(chunk, nearest).tensors
            for tensor, source in zip(target.tensors, sources, strict=True):
                tensor.copy_(source)


def _top_code(codes: Tensor) -> int:
    return torch.iinfo(codes.dtype).max


def _expand(code: Any, like: Tensor) -> Any:
    """Return the level of a code, which is proportional to its value."""
    if like.dtype == torch.int8:
        return code * abs(code)
    return (code * code) * (code * code)


def _encode_blocks(x: Tensor, noise: Tensor, like: Tensor) -> Stored:
    """Encode [blocks, 16] as codes of the dtype of `like`."""
    top, is_signed, magnitude = _top_code(like), like.dtype == torch.int8, x.abs()
    largest = magnitude.amax(1, keepdim=True).clamp(min=MIN_SCALE)
    scales = round_to_bf16(largest, noise[:, :1] & 0xFFFF)
    level = magnitude * (torch.full_like(largest, _expand(top, like)) / scales.float())
    below = (level.sqrt() if is_signed else level.sqrt().sqrt()).floor()
    low, high = _expand(below, like), _expand(below + 1, like)
    uniform = ((noise >> 16).float() + 0.5) * 2.0**-16
    codes = (below + (level - low > uniform * (high - low))).clamp(max=top)
    codes = codes.where(magnitude < largest, top)  # its rounding is that of the scale
    codes = codes * x.sign() if is_signed else codes.maximum(x.sign())
    return Stored(codes.to(like.dtype).flatten(), scales.flatten())


def zero_state(
    name: str,
    local: Sequence[int],
    shape: Sequence[int],
    config: OptimizerConfig,
    device: torch.device,
    *,
    pinned: bool = False,
) -> Stored:
    """Allocate the state `name` for a `local` shard of a parameter of this global shape."""

    def zeros(size: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=device, pin_memory=pinned)

    if not config.is_in_blocks(shape):
        return Stored(
            zeros(local, torch.float32 if config.state_dtype == "fp32" else torch.bfloat16)
        )
    codes = zeros(local, torch.uint8 if name == _SECOND_MOMENT else torch.int8)
    return Stored(codes, zeros([math.prod(local) // STATE_BLOCK], torch.bfloat16))
