"""Cases that hold the GPU's FP8 kernels to the emulation, within the bounds of bf16."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.fp8 import dimension
from meshmoe.models.kernels.activations import GLU, activate
from meshmoe.models.kernels.fp8.cast import PLAIN, Fp8Cast
from meshmoe.models.kernels.fp8.matmul import Fp8Matmul
from meshmoe.models.kernels.matmul import linear
from meshmoe.models.kernels.norms import rms_norm
from meshmoe.models.moe.backends import Matrices, Routing
from meshmoe.trainer.checks.case import Case, RandomTensors, Rounding, Tensors
from meshmoe.trainer.checks.cases.experts import ExpertsCase
from meshmoe.trainer.compat import lacks_fp8

_EPS, _OUTLIER = 1e-6, 40.0


def _matmul(cast: Fp8Cast, inputs: int, outputs: int, parts: int = 1) -> Fp8Matmul:
    return Fp8Matmul(None, cast, dimension(cast, inputs), dimension(cast, outputs, parts))


def _with_hard_rows(x: Tensor) -> Tensor:
    """Make one row zero, and give another an outlier."""
    x.detach()[:1], x.detach()[1:2, 0] = 0, _OUTLIER
    return x


@dataclass(frozen=True)
class Fp8MatmulCase(Case):
    """One linear layer. Both sides cast the same values, so only the accumulation may differ."""

    tokens: int
    hidden: int
    width: int
    blockwise: bool

    @property
    def reduction_length(self) -> int:
        return max(self.tokens, self.hidden, 2 * self.width)

    def inputs(self, random: RandomTensors) -> Tensors:
        weight = random.leaf(self.width, self.hidden, std=self.hidden**-0.5)
        return {"x": _with_hard_rows(random.leaf(self.tokens, self.hidden)), "weight": weight}

    def obstacle(self, kernel: str, x: Tensors) -> str | None:
        return None if kernel == "emulated" else lacks_fp8(x["x"].device)

    def _run(self, kernel: str, x: Tensors, rounded: Rounding | None) -> Tensor:
        """Run a kernel, or with `rounded` the reference."""
        matmul = _matmul(Fp8Cast(self.blockwise, kernel), self.hidden, self.width)
        return linear(x["x"], x["weight"], matmul)

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        return lambda x: {"out": self._run(kernel, x, None)}

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        return {"out": rounded(self._run("emulated", x, rounded))}

    def halved(self) -> Self | None:
        return replace(self, tokens=self.tokens // 2) if self.tokens > 1 else None


@dataclass(frozen=True)
class Fp8MlpCase(Fp8MatmulCase):
    """A norm and a gated MLP, whose casts the norm and the GLU make. Sizes are whole blocks."""

    def inputs(self, random: RandomTensors) -> Tensors:
        hidden, width = self.hidden, self.width
        return {
            "x": random.leaf(self.tokens, hidden),
            "gain": random.leaf(hidden, std=0.3, mean=1.0),
            "w_in": random.leaf(2 * width, hidden, std=hidden**-0.5),
            "w_out": random.leaf(hidden, width, std=width**-0.5),
        }

    def _run(self, kernel: str, x: Tensors, rounded: Rounding | None) -> Tensor:
        cast = Fp8Cast(self.blockwise, kernel)
        matmul, norm = (
            Fp8Matmul(None, cast, PLAIN, PLAIN),
            "torch" if cast.is_emulated else "triton",
        )
        if rounded is None:
            hidden = linear(rms_norm(x["x"], x["gain"], _EPS, norm, cast), x["w_in"], matmul)
            return linear(activate(hidden, GLU("silu", 2), cast), x["w_out"], matmul)
        normed = rounded(F.rms_norm(x["x"], x["gain"].shape, x["gain"], _EPS))
        gate, up = rounded(linear(normed, x["w_in"], matmul)).chunk(2, -1)
        return linear(rounded(F.silu(gate) * up), x["w_out"], matmul)


@dataclass(frozen=True)
class Fp8ExpertsCase(ExpertsCase):
    """A backend's experts in FP8, with `fp8` for `kernels.fp8` on a GPU that has FP8."""

    blockwise: bool = False
    fp8: str = "torch"

    def inputs(self, random: RandomTensors) -> Tensors:
        x = super().inputs(random)
        return x | {"tokens": _with_hard_rows(x["tokens"])}

    def obstacle(self, kernel: str, x: Tensors) -> str | None:
        if kernel == "megablocks":
            return "it has no FP8 GEMMs"
        return "it applies the routing weights after the cast" if kernel == "reference" else None

    def _matmuls(self, kernel: str) -> tuple[Fp8Matmul, Fp8Matmul]:
        cast, hidden, width = Fp8Cast(self.blockwise, kernel), self.hidden, self.width
        return _matmul(cast, hidden, width, 1 + self.gated), _matmul(cast, width, hidden)

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        up, down = self._matmuls("emulated" if lacks_fp8(device) else self.fp8)
        backend = self._backend(kernel)

        def call(x: Tensors) -> Tensors:
            routing = Routing(x["ids"], x["weights"], int(x["pairs"]))
            weights = x["w_in"], x["w_out"], self.activation
            matrices = Matrices(*weights, up, b_in=x.get("b_in"), out_matmul=down)
            return {"out": backend(x["tokens"], routing, matrices)}

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        (up, down), glu = self._matmuls("emulated"), GLU(self.activation, 1 + self.gated)
        out = torch.zeros_like(x["tokens"])
        for expert, (w_in, w_out) in enumerate(zip(x["w_in"], x["w_out"], strict=True)):
            token, slot = torch.where(x["ids"] == expert)
            hidden = linear(x["tokens"][token], w_in.flatten(0, 1), up)
            hidden = rounded(hidden + x["b_in"][expert].flatten() if self.bias else hidden)
            active = rounded(glu.forward(hidden)) * rounded(x["weights"][token, slot, None])
            out = out.index_add(0, token, rounded(linear(rounded(active), w_out, down)))
        return {"out": out}


@dataclass(frozen=True)
class Fp8GroupedCase(Fp8ExpertsCase):
    """The same for a value of `kernels.fp8`, whose grouped GEMMs the `fused` backend calls."""

    def obstacle(self, kernel: str, x: Tensors) -> str | None:
        return None if kernel == "emulated" else lacks_fp8(x["tokens"].device)

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        return Fp8ExpertsCase.bind(replace(self, fp8=kernel), "fused", device)
