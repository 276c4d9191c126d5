"""A backend on the tokens that have reached a rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.config import ModelConfig, MoEConfig
from meshmoe.models.config.fields import ActivationName
from meshmoe.models.kernels.gradient_sum import GradientSum
from meshmoe.models.moe.backends import BACKENDS, Backend, Matrices, Routing
from meshmoe.trainer.checks.case import Case, Draw, Stored, Tensors
from meshmoe.trainer.parallel.expert.megablocks import megablocks_backend

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
}
_LEAVES = "tokens", "weights", "w_in", "w_out"


def _on_a_grid(x: Tensor, std: float) -> Tensor:
    """Round to so few bits that fp32 sums the products of two such tensors exactly."""
    step = 2.0 ** math.floor(math.log2(std / 4))
    return (x.detach() / step).round_().mul_(step).requires_grad_()


def model_around(moe: MoEConfig, hidden: int) -> ModelConfig:
    """For a module that reads only these two from a model's config."""
    return ModelConfig(hidden_size=hidden, head_dim=2, moe=moe)


def choose_experts(draw: Draw, tokens: int, experts: int, top_k: int, *, uneven: bool) -> Tensor:
    """Return ids [T, K]. An uneven load follows Zipf's law, and leaves every third expert empty."""
    scores = draw.uniform(tokens, experts).log_()
    if not uneven:
        return scores.topk(top_k).indices
    numbers = torch.arange(experts, device=draw.device)
    ids = (scores * (numbers + 1)).masked_fill(numbers % 3 == 1, -torch.inf).topk(top_k).indices
    return ids.where(ids % 3 != 1, -1)


@dataclass(frozen=True)
class ExpertsCase(Case):
    tokens: int  # of all the ranks that send here
    hidden: int
    width: int
    local_experts: int
    top_k: int
    ranks: int = 1  # a token's choices on the other ranks have the id -1
    load: Literal["even", "uneven", "none"] = "even"
    routed_rows_only: bool = False  # as after an all-to-all
    gated: bool = True
    activation: ActivationName = "silu"

    @property
    def longest_sum(self) -> int:
        return max(self.tokens, self.hidden, 2 * self.width)

    def inputs(self, draw: Draw) -> Tensors:
        experts, hidden, width = self.local_experts, self.hidden, self.width
        uneven = self.load == "uneven"
        ids = choose_experts(draw, self.tokens, experts * self.ranks, self.top_k, uneven=uneven)
        ids = ids.where(ids < experts, -1)
        if self.load == "none":
            ids = torch.full_like(ids, -1)
        if self.routed_rows_only:
            ids = ids[(ids >= 0).any(1)]
        tokens = draw.leaf(len(ids), hidden)
        w_in = draw.leaf(experts, 1 + self.gated, width, hidden, std=hidden**-0.5)
        if self.activation == "relu":  # or the order of a sum could move it across the kink
            tokens, w_in = _on_a_grid(tokens, 1.0), _on_a_grid(w_in, hidden**-0.5)
        return {
            "ids": ids,
            "tokens": tokens,
            "weights": draw.uniform(*ids.shape).requires_grad_(),
            "w_in": w_in,
            "w_out": draw.leaf(experts, hidden, width, std=width**-0.5),
            "pairs": (ids >= 0).sum().cpu(),
        }

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        backend = self._backend(kernel)

        def call(x: Tensors) -> Tensors:
            routing = Routing(x["ids"], x["weights"], int(x["pairs"]))
            matrices = Matrices(x["w_in"], x["w_out"], self.activation)
            return {"out": backend(x["tokens"], routing, matrices)}

        return call

    def _backend(self, kernel: str) -> Backend:
        if kernel != "megablocks":
            return BACKENDS[kernel]
        moe = MoEConfig(ffn_hidden_size=self.width, gated=self.gated, activation=self.activation)
        return megablocks_backend(model_around(moe, self.hidden), self.local_experts)

    def reference(self, x: Tensors, stored: Stored) -> Tensors:
        ids, top_k = x["ids"].flatten(), x["ids"].shape[1]
        slots = [(ids == expert).nonzero()[:, 0] for expert in range(self.local_experts)]
        sizes, order = [len(own) for own in slots], torch.cat(slots)
        rows = stored(x["tokens"][order // top_k]).split(sizes)
        results = []
        for own, w_in, w_out in zip(rows, x["w_in"], x["w_out"], strict=True):
            hidden = stored(own @ w_in.mT)
            active = stored(_ACTIVATIONS[self.activation](hidden[0]))
            if self.gated:
                active = stored(active * hidden[1])
            results.append(stored(active @ w_out.T))
        weighted = torch.cat(results) * stored(x["weights"]).flatten()[order, None]
        return {"out": torch.zeros_like(x["tokens"]).index_add(0, order // top_k, weighted)}

    def halved(self) -> Self | None:
        """Halve the experts with the tokens, so that each grouped GEMM keeps its shape."""
        if self.tokens < 2:
            return None
        experts = max(self.local_experts // 2, -(-self.top_k // self.ranks))
        return replace(self, tokens=self.tokens // 2, local_experts=experts)


@dataclass(frozen=True)
class ExpertsStepCase(ExpertsCase):
    """The variants of a kernel that only a whole step meets: evaluation with no graph, and two
    micro-batches, the second recomputed, whose wgrads add up in fp32 sums."""

    def inputs(self, draw: Draw) -> Tensors:
        x = {name: tensor.detach() for name, tensor in super().inputs(draw).items()}
        return x | {"grad": draw.normal(*x["tokens"].shape)}

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        backend = self._backend(kernel)

        def call(x: Tensors) -> Tensors:
            leaves = {name: x[name].detach().requires_grad_() for name in _LEAVES}
            sums = {name: torch.empty_like(x[name], dtype=torch.float32) for name in _LEAVES[2:]}
            for name, total in sums.items():
                GradientSum(total).attach(leaves[name])
            inputs = leaves["tokens"], Routing(x["ids"], leaves["weights"], int(x["pairs"]))
            matrices = Matrices(leaves["w_in"], leaves["w_out"], self.activation)
            for needs_output in (True, False):
                backend(*inputs, matrices._replace(needs_output=needs_output)).backward(x["grad"])
            grads = {name: sums.get(name, leaves[name].grad) for name in _LEAVES}
            with torch.no_grad():
                return {"out": backend(*inputs, matrices)} | _named_as_sums(grads)

        return call

    def reference(self, x: Tensors, stored: Stored) -> Tensors:
        leaves = {name: x[name].detach().requires_grad_() for name in _LEAVES}
        out = super().reference(x | leaves, stored)["out"]
        grads = torch.autograd.grad(out, [*leaves.values()], 2 * x["grad"])
        return {"out": out.detach()} | _named_as_sums(dict(zip(leaves, grads, strict=True)))


def _named_as_sums(grads: dict[str, Any]) -> Tensors:
    return {f"summed grad_{name}": grad for name, grad in grads.items()}
