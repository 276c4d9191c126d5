"""The case for an expert backend on a frozen base, with LoRA adapters."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from meshmoe.models.kernels.adapted_experts import ExpertAdapters
from meshmoe.models.kernels.matmul import STANDARD_MATMUL, FrozenMatmul
from meshmoe.models.kernels.nf4 import Nf4Layout
from meshmoe.models.moe.backends import Matrices, Routing
from meshmoe.trainer.checks.case import RandomTensors, Rounding, Tensors
from meshmoe.trainer.checks.cases.experts import ExpertsCase

_SCALE = 2.0


@dataclass(frozen=True)
class AdaptedExpertsCase(ExpertsCase):
    """The gradients of the tokens, the routing weights and the adapters. The base may be NF4."""

    rank: int = 16
    nf4: bool = False

    def _layouts(self) -> dict[str, Nf4Layout]:
        layouts = {"w_in": Nf4Layout(self.hidden, False), "w_out": Nf4Layout(self.hidden, True)}
        return layouts if self.nf4 else {}

    def inputs(self, random: RandomTensors) -> Tensors:
        x = super().inputs(random)
        x |= {name: x[name].detach() for name in ("w_in", "w_out", "b_in") if name in x}
        for name, layout in self._layouts().items():
            x[f"packed_{name}"] = layout.pack(x[name].float())
            x[name] = layout.unpack(x[f"packed_{name}"].cpu(), random.dtype).to(random.device)
        experts, rank, rows = self.local_experts, self.rank, x["w_in"].shape[1] * self.width
        return x | {
            "in_a": random.leaf(experts, rank, self.hidden, std=self.hidden**-0.5),
            "in_b": random.leaf(experts, rows, rank, std=0.1 * rank**-0.5),
            "out_a": random.leaf(experts, rank, self.width, std=self.width**-0.5),
            "out_b": random.leaf(experts, self.hidden, rank, std=0.1 * rank**-0.5),
        }

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        backend, layouts = self._backend(kernel), self._layouts()
        up, down = (
            FrozenMatmul(nf4=layouts[name]) if layouts else STANDARD_MATMUL
            for name in ("w_in", "w_out")
        )

        def call(x: Tensors) -> Tensors:
            w_in, w_out = (x.get(f"packed_{name}", x[name]) for name in ("w_in", "w_out"))
            adapters = ExpertAdapters(x["in_a"], x["in_b"], x["out_a"], x["out_b"], _SCALE)
            matrices = Matrices(
                w_in, w_out, self.activation, up, True, x.get("b_in"), down, adapters
            )
            routing = Routing(x["ids"], x["weights"], int(x["pairs"]))
            return {"out": backend(x["tokens"], routing, matrices)}

        return call

    def project(
        self, x: Tensors, name: str, expert: int, rows: Tensor, rounded: Rounding
    ) -> Tensor:
        base = super().project(x, name, expert, rows, rounded)
        a, b = (x[f"{name.removeprefix('w_')}_{factor}"][expert] for factor in "ab")
        b = b.view(*x[name][expert].shape[:-1], self.rank)
        return rounded(base + rounded(rounded(rounded(rows) @ a.T) * _SCALE @ b.mT))
