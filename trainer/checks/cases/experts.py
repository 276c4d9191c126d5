"""Cases for the expert backends, on the tokens that have been dispatched to one rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.config import ModelConfig, MoEConfig
from meshmoe.models.config.fields import ActivationName
from meshmoe.models.kernels.wgrad import GradientSum
from meshmoe.models.moe.backends import BACKENDS, Backend, Matrices, Routing
from meshmoe.trainer.checks.case import Case, RandomTensors, Rounding, Tensors
from meshmoe.trainer.parallel.expert.megablocks import megablocks_backend

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "clamped_swiglu": lambda x: x.clamp(max=7) * torch.sigmoid(1.702 * x.clamp(max=7)),
}
_LEAVES = "tokens", "weights", "w_in", "w_out"


def _quantize(x: Tensor, std: float) -> Tensor:
    """Round to so few bits that a matmul of two such tensors is exact in fp32."""
    step = 2.0 ** math.floor(math.log2(std / 4))
    return (x.detach() / step).round_().mul_(step).requires_grad_()


def minimal_model_config(moe: MoEConfig, hidden: int) -> ModelConfig:
    """Return a config for a module that reads only the MoE section and the hidden size."""
    return ModelConfig(hidden_size=hidden, head_dim=2, moe=moe)


def choose_experts(
    random: RandomTensors, tokens: int, experts: int, top_k: int, *, uneven: bool
) -> Tensor:
    """Return ids [T, K]. An uneven load follows Zipf's law, and leaves every third expert empty."""
    scores = random.uniform(tokens, experts).log_()
    if not uneven:
        return scores.topk(top_k).indices
    numbers = torch.arange(experts, device=random.device)
    ids = (scores * (numbers + 1)).masked_fill(numbers % 3 == 1, -torch.inf).topk(top_k).indices
    return ids.where(ids % 3 != 1, -1)


@dataclass(frozen=True)
class ExpertsCase(Case):
    """A backend's forward and backward pass on tokens [T, H] with their expert ids [T, K]."""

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
    bias: bool = False  # of the up-projection

    @property
    def reduction_length(self) -> int:
        return max(self.tokens, self.hidden, 2 * self.width)

    def inputs(self, random: RandomTensors) -> Tensors:
        experts, hidden, width = self.local_experts, self.hidden, self.width
        uneven = self.load == "uneven"
        ids = choose_experts(random, self.tokens, experts * self.ranks, self.top_k, uneven=uneven)
        ids = ids.where(ids < experts, -1)
        if self.load == "none":
            ids = torch.full_like(ids, -1)
        if self.routed_rows_only:
            ids = ids[(ids >= 0).any(1)]
        tokens = random.leaf(len(ids), hidden)
        w_in = random.leaf(experts, 2 if self.gated else 1, width, hidden, std=hidden**-0.5)
        if self.activation == "relu":  # or summation order could flip a sign at ReLU's kink
            tokens, w_in = _quantize(tokens, 1.0), _quantize(w_in, hidden**-0.5)
        x = {
            "ids": ids,
            "tokens": tokens,
            "weights": random.uniform(*ids.shape).requires_grad_(),
            "w_in": w_in,
            "w_out": random.leaf(experts, hidden, width, std=width**-0.5),
            "pairs": (ids >= 0).sum().cpu(),
        }
        if self.bias:  # a few units lie far past gpt-oss's clamp, and none near it
            units = torch.arange(width, device=random.device)
            past = (units % 8 == 3) * 16.0 - (units % 8 == 6) * 16.0
            b_in = random.normal(*w_in.shape[:3], std=0.1) + past.to(random.dtype)
            x["b_in"] = b_in.requires_grad_()
        return x

    def obstacle(self, kernel: str, x: Tensors) -> str | None:
        return "it takes no bias" if self.bias and kernel == "megablocks" else None

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        backend = self._backend(kernel)

        def call(x: Tensors) -> Tensors:
            routing = Routing(x["ids"], x["weights"], int(x["pairs"]))
            matrices = Matrices(x["w_in"], x["w_out"], self.activation, b_in=x.get("b_in"))
            return {"out": backend(x["tokens"], routing, matrices)}

        return call

    def _backend(self, kernel: str) -> Backend:
        if kernel != "megablocks":
            return BACKENDS[kernel]
        moe = MoEConfig(ffn_hidden_size=self.width, gated=self.gated, activation=self.activation)
        return megablocks_backend(minimal_model_config(moe, self.hidden), self.local_experts)

    def project(
        self, x: Tensors, name: str, expert: int, rows: Tensor, rounded: Rounding
    ) -> Tensor:
        """Multiply an expert's rows by its matrices in the stack `name`, for the reference."""
        return rounded(rows @ x[name][expert].mT)

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        ids, top_k = x["ids"].flatten(), x["ids"].shape[1]
        slots = [(ids == expert).nonzero()[:, 0] for expert in range(self.local_experts)]
        sizes, order = [len(expert_slots) for expert_slots in slots], torch.cat(slots)
        rows = rounded(x["tokens"][order // top_k]).split(sizes)
        results = []
        # A slice's backward pass would make a gradient as large as the stack, for each expert.
        stacks: Any = {name: x[name].unbind() for name in ("w_in", "w_out")}
        for expert in range(self.local_experts):
            hidden = self.project(x | stacks, "w_in", expert, rows[expert], rounded)
            if self.bias:
                hidden = rounded(hidden + x["b_in"][expert, :, None])
            active = rounded(_ACTIVATIONS[self.activation](hidden[0]))
            if self.activation == "clamped_swiglu":
                active = rounded(active * rounded(hidden[1].clamp(-7, 7) + 1))
            elif self.gated:
                active = rounded(active * hidden[1])
            results.append(self.project(x | stacks, "w_out", expert, active, rounded))
        weighted = torch.cat(results) * rounded(x["weights"]).flatten()[order, None]
        return {"out": torch.zeros_like(x["tokens"]).index_add(0, order // top_k, weighted)}

    def halved(self) -> Self | None:
        """Halve the experts with the tokens, so that each grouped GEMM keeps its shape."""
        if self.tokens < 2:
            return None
        experts = max(self.local_experts // 2, math.ceil(self.top_k / self.ranks))
        return replace(self, tokens=self.tokens // 2, local_experts=experts)


@dataclass(frozen=True)
class ExpertsStepCase(ExpertsCase):
    """The variants of a kernel that only a full training step uses.

    It runs two micro-batches whose wgrads accumulate in fp32, the second as under activation
    checkpointing, and then a forward pass without autograd, as in evaluation.
    """

    def inputs(self, random: RandomTensors) -> Tensors:
        x = {name: tensor.detach() for name, tensor in super().inputs(random).items()}
        return x | {"grad": random.normal(*x["tokens"].shape)}

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        backend = self._backend(kernel)

        def call(x: Tensors) -> Tensors:
            leaves = {name: x[name].detach().requires_grad_() for name in _LEAVES}
            sums = {name: torch.empty_like(x[name], dtype=torch.float32) for name in _LEAVES[2:]}
            for name, total in sums.items():
                GradientSum(total).attach(leaves[name])
            inputs = leaves["tokens"], Routing(x["ids"], leaves["weights"], int(x["pairs"]))
            matrices = Matrices(leaves["w_in"], leaves["w_out"], self.activation)
            if self.bias:
                matrices = matrices._replace(b_in=x["b_in"].detach().requires_grad_())
            for needs_output in (True, False):
                backend(*inputs, matrices._replace(needs_output=needs_output)).backward(x["grad"])
            grads = {name: sums.get(name, leaves[name].grad) for name in _LEAVES}
            with torch.no_grad():
                return {"out": backend(*inputs, matrices)} | _named_as_sums(grads)

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        leaves = {name: x[name].detach().requires_grad_() for name in _LEAVES}
        out = super().reference(x | leaves, rounded)["out"]
        grads = torch.autograd.grad(out, [*leaves.values()], 2 * x["grad"])
        return {"out": out.detach()} | _named_as_sums(dict(zip(leaves, grads, strict=True)))


def _named_as_sums(grads: dict[str, Any]) -> Tensors:
    return {f"summed grad_{name}": grad for name, grad in grads.items()}
