"""Cases for RMSNorm with its residual add, and for QK norm with RoPE."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from meshmoe.models.kernels.norms import add_rms_norm, rms_norm
from meshmoe.models.kernels.rope import qk_norm_rope
from meshmoe.trainer.checks.case import Case, RandomTensors, Rounding, Tensors

_EPS = 1e-6


def _rms_norm_reference(x: Tensor, weight: Tensor, rounded: Rounding) -> Tensor:
    return rounded(rounded(x * (x.square().mean(-1, keepdim=True) + _EPS).rsqrt()) * weight)


@dataclass(frozen=True)
class NormCase(Case):
    """RMSNorm of [T, H], optionally fused with the residual add before it."""

    tokens: int
    hidden: int
    residual: bool = False

    @property
    def reduction_length(self) -> int:
        return max(self.tokens, self.hidden)

    def inputs(self, random: RandomTensors) -> Tensors:
        names = ("x", "update") if self.residual else ("x",)
        rows = {name: random.leaf(self.tokens, self.hidden, mean=0.3) for name in names}
        return rows | {"weight": random.leaf(self.hidden, std=0.3, mean=1.0)}

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        def call(x: Tensors) -> Tensors:
            if not self.residual:
                return {"out": rms_norm(x["x"], x["weight"], _EPS, kernel)}
            summed, out = add_rms_norm(x["x"], x["update"], x["weight"], _EPS, kernel)
            return {"sum": summed, "out": out}

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        if not self.residual:
            return {"out": _rms_norm_reference(x["x"], x["weight"], rounded)}
        summed = rounded(x["x"] + x["update"])
        return {"sum": summed, "out": _rms_norm_reference(summed, x["weight"], rounded)}

    def halved(self) -> Self | None:
        return replace(self, tokens=self.tokens // 2) if self.tokens > 1 else None


@dataclass(frozen=True)
class RopeCase(Case):
    """QK norm and RoPE, from the fused QKV projection's output to q, k and v."""

    batch: int
    length: int
    heads: int
    kv_heads: int
    head_size: int
    qk_norm: bool = True

    @property
    def reduction_length(self) -> int:
        return max(self.head_size, self.batch * self.length * self.heads if self.qk_norm else 1)

    @property
    def _split(self) -> list[int]:
        return [self.heads, self.kv_heads, self.kv_heads]

    def inputs(self, random: RandomTensors) -> Tensors:
        angles = random.uniform(1, self.length, 1, self.head_size // 2) * 2 * torch.pi
        cos, sin = angles.cos().to(random.dtype), angles.sin().to(random.dtype)
        names = ("q_weight", "k_weight") if self.qk_norm else ()
        return {
            "qkv": random.leaf(self.batch, self.length, sum(self._split), self.head_size),
            "cos": torch.cat([cos, cos], -1),
            "sin": torch.cat([-sin, sin], -1),
            **{name: random.leaf(self.head_size, std=0.3, mean=1.0) for name in names},
        }

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        def call(x: Tensors) -> Tensors:
            weights = x.get("q_weight"), x.get("k_weight")
            outputs = qk_norm_rope(
                x["qkv"], self._split, *weights, _EPS, x["cos"], x["sin"], kernel
            )
            return dict(zip("qkv", outputs, strict=True))

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        out = dict(zip("qkv", x["qkv"].split(self._split, 2), strict=True))
        cos, sin = (x[name].chunk(2, -1)[1] for name in ("cos", "sin"))
        for name in "qk":
            part = (
                _rms_norm_reference(out[name], x[f"{name}_weight"], rounded)
                if self.qk_norm
                else out[name]
            )
            a, b = part.chunk(2, -1)
            out[name] = rounded(
                torch.cat([rounded(a * cos) - b * sin, rounded(b * cos) + a * sin], -1)
            )
        return out

    def halved(self) -> Self | None:
        return replace(self, length=self.length // 2) if self.length > 1 else None
