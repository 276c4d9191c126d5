"""Backends: stateless functions that run a rank's local experts on the tokens that reached it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshmoe.models.kernels import rehearsal
from meshmoe.models.kernels.activations import GLU
from meshmoe.models.kernels.adapted_experts import (
    ExpertAdapters,
    SortedRows,
    adapted_experts,
    in_cpu_blocks,
    in_one_block,
)
from meshmoe.models.kernels.cpu.experts import blocked_experts
from meshmoe.models.kernels.fp8.matmul import Fp8Matmul
from meshmoe.models.kernels.grouped_gemm import alignment_padding, grouped_experts
from meshmoe.models.kernels.matmul import STANDARD_MATMUL, FrozenMatmul, Matmul, linear
from meshmoe.models.kernels.wgrad import GradientSum, WeightGradients
from meshmoe.models.recomputation import once


class Routing(NamedTuple):
    """Each token's experts and routing weights. An id of -1 is dropped, or is another rank's."""

    expert_ids: Tensor  # [T, K]: global ones for a dispatcher, local ones for a backend
    weights: Tensor  # [T, K]
    num_pairs: int | None  # ids that are not -1, if the host knows that without a sync

    def count_pairs(self) -> int:
        """Return the number of (token, expert) pairs, with a host sync if it is not known."""
        return once(self._read_pairs) if self.num_pairs is None else self.num_pairs

    def _read_pairs(self) -> int:
        return int((self.expert_ids >= 0).sum())


class Matrices(NamedTuple):
    """The local experts' weights, and how to compute with them."""

    w_in: Tensor  # [E, 2, W, H]: gate, then up. Without a gate, [E, 1, W, H].
    w_out: Tensor  # [E, H, W]
    activation: str
    matmul: Matmul = STANDARD_MATMUL
    needs_output: bool = True  # if not, a backend may skip the down-projection
    b_in: Tensor | None = None  # [E, 1 or 2, W], the bias of w_in. The layer adds that of w_out.
    out_matmul: Matmul | None = None  # that of w_out, if it differs
    adapters: ExpertAdapters | None = None

    @property
    def is_adapted(self) -> bool:
        """Whether the weights are a frozen base that has adapters, or has to be converted."""
        return self.adapters is not None or isinstance(self.matmul, FrozenMatmul)

    @property
    def matmuls(self) -> tuple[Matmul, Matmul]:
        """Those of w_in and of w_out."""
        return self.matmul, self.out_matmul or self.matmul

    @property
    def plain(self) -> tuple[Tensor, Tensor, str, Matmul, bool, Tensor | None]:
        """The arguments of the kernels for experts that are not adapted."""
        return self.w_in, self.w_out, self.activation, self.matmul, self.needs_output, self.b_in

    def run_adapted(self, tokens: Tensor, weights: Tensor, rows: SortedRows) -> Tensor:
        """Run adapted experts with the GEMMs of `rows`, and sum by the routing `weights`."""
        experts = (self.w_in, self.w_out), self.matmuls, self.adapters, self.activation, self.b_in
        return adapted_experts(tokens, weights, rows, *experts, needs_output=self.needs_output)

    def require_standard_gemms(self, backend: str) -> None:
        """Refuse a converter's GEMMs for a backend that has its own fused into its kernels."""
        if not self.matmul.has_standard_gemms():
            raise NotImplementedError(
                f"ep_plan.backend={backend} cannot run the GEMMs of {type(self.matmul).__name__}. "
                "Use ep_plan.backend=fused."
            )


# Maps tokens [T, H] to the weighted sum of each one's local expert outputs, [T, H]. Even when the
# result is all zeros, autograd must connect it to the tokens, the routing weights and all the
# weights. Otherwise this rank would skip collectives in the backward pass.
Backend = Callable[[Tensor, Routing, Matrices], Tensor]


def reference(tokens: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
    """Run one expert after another: the reference implementation."""
    glu = GLU(matrices.activation, matrices.w_in.shape[1])
    # Only a parameter's own wgrad can wait.
    up, down = (replace(matmul, deferred=None) for matmul in matrices.matmuls)
    lora = matrices.adapters
    out = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, torch.float32))
    for expert, (w_in, w_out) in enumerate(zip(matrices.w_in, matrices.w_out, strict=True)):
        token, slot = torch.where(routing.expert_ids == expert)
        rows = tokens[token]
        hidden = linear(rows, w_in.flatten(0, 1), up)
        if lora is not None:
            hidden = hidden + lora.scale * (rows @ lora.in_a[expert].T) @ lora.in_b[expert].T
        if matrices.b_in is not None:
            hidden = hidden + matrices.b_in[expert].flatten()
        result = linear(active := glu.forward(hidden), w_out, down).to(out.dtype)
        if lora is not None:
            result = result + lora.scale * (active @ lora.out_a[expert].T) @ lora.out_b[expert].T
        out = out.index_add(0, token, result * routing.weights[token, slot, None])
    return out.to(tokens.dtype)


class _NoTokens(torch.autograd.Function):
    """Saves the inputs and returns the gradients that a busy rank does, so both stay in step."""

    @staticmethod
    def forward(ctx: Any, gradients: WeightGradients, *inputs: Tensor) -> Tensor:
        ctx.gradients, ctx.sums = gradients, [*map(GradientSum.of, inputs[2:])]
        ctx.save_for_backward(*inputs)
        return torch.zeros_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, weights, *matrices), sums = ctx.saved_tensors, ctx.sums

        def zero_wgrads() -> list[Tensor | None]:
            for running in sums:
                if running is not None and running.claim():
                    running.total.zero_()
            return [None if s else torch.zeros_like(w) for w, s in zip(matrices, sums, strict=True)]

        return None, *map(torch.zeros_like, (tokens, weights)), *ctx.gradients(zero_wgrads)


def no_tokens(tokens: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
    """Return zeros that are connected to the graph, for a rank that no token was routed to."""
    gradients = WeightGradients(matrices.matmul.deferred, matrices.w_in, matrices.w_out)
    out = _NoTokens.apply(gradients, tokens, routing.weights, matrices.w_in, matrices.w_out)
    for other in (matrices.b_in, *(matrices.adapters or ())):
        if isinstance(other, Tensor):
            out = out + other[:0].sum()
    return out


def fused(tokens: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
    """Run the experts with torch's grouped GEMMs, or on a CPU in cache-sized blocks."""
    if matrices.is_adapted:
        return _fused_adapted(tokens, routing, matrices)
    matmul = matrices.matmul
    in_blocks = rehearsal.takes_cpu_path(tokens.device) and matmul.has_standard_gemms()
    if not in_blocks and any(alignment_padding(tokens, matrices.w_out)):
        # The padded copies' graph is freed when the backward pass ends, so no wgrad can wait.
        matrices = matrices._replace(matmul=replace(matmul, deferred=None))
    if not (num_pairs := routing.count_pairs()):
        return no_tokens(tokens, routing, matrices)
    experts = (
        blocked_experts if in_blocks else partial(grouped_experts, out_matmul=matrices.out_matmul)
    )
    return experts(tokens, routing.expert_ids, routing.weights, num_pairs, *matrices.plain)


def _fused_adapted(tokens: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
    if not (num_pairs := routing.count_pairs()):
        return no_tokens(tokens, routing, matrices)
    if rehearsal.takes_cpu_path(tokens.device):
        rows = in_cpu_blocks(tokens, routing.expert_ids, num_pairs, matrices.w_in)
    else:
        rows = in_one_block(routing.expert_ids, num_pairs, len(matrices.w_in))
    return matrices.run_adapted(tokens, routing.weights, rows)


def triton(tokens: Tensor, routing: Routing, matrices: Matrices, *, tma: bool = True) -> Tensor:
    """Run the experts with our Triton kernels. Triton is optional, so it is imported on use."""
    from meshmoe.models.kernels.triton.adapted import in_triton_tiles
    from meshmoe.models.kernels.triton.experts import triton_experts

    expert_ids, weights, num_pairs = routing
    if matrices.is_adapted:
        if not (num_pairs := routing.count_pairs()):
            return no_tokens(tokens, routing, matrices)
        rows = in_triton_tiles(tokens, expert_ids, num_pairs, len(matrices.w_in), allow_tma=tma)
        return matrices.run_adapted(tokens, weights, rows)
    if not isinstance(matrices.matmul, Fp8Matmul):
        matrices.require_standard_gemms("triton")
    elif matrices.matmul.cast.is_emulated:
        return fused(tokens, routing, matrices)
    if not len(tokens) or num_pairs == 0:
        return no_tokens(tokens, routing, matrices)
    return triton_experts(
        tokens,
        expert_ids,
        weights,
        num_pairs,
        *matrices.plain,
        out_matmul=matrices.out_matmul,
        allow_tma=tma,
    )


BACKENDS: dict[str, Backend] = {
    "fused": fused,
    "reference": reference,
    "triton": triton,
    "triton_no_tma": partial(triton, tma=False),
}
