"""All of a rank's experts as one autograd function over the Triton kernels."""

from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.profiler import record_function

from models.kernels.postponed import Postponed, WeightGradients
from models.kernels.triton.glu import glu, glu_backward
from models.kernels.triton.permute import Rows, sort_by_expert, sum_by_token
from models.kernels.triton.products import outer, product
from models.kernels.triton.tiles import TILES


def _by_matrices(
    tokens: Tensor,
    grad: Tensor,
    rows: Rows,
    shape: torch.Size,
    grad_hidden: Tensor | None,
    active: Tensor | None,
) -> list[Tensor | None]:
    """The gradients of w_in and w_out, each if its rows are given."""
    gradients: list[Tensor | None] = [None, None]
    with torch.cuda.device_of(grad):
        if grad_hidden is not None:
            gradients[0] = outer(grad_hidden, tokens, rows, tokens_left=False).view(shape)
        if active is not None:
            gradients[1] = outer(grad, active, rows, tokens_left=True)
    return gradients


class _TritonExperts(torch.autograd.Function):
    """Beside its inputs and the row indices, keeps only the first product for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        weights: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        rows: Rows,
        activation: str,
        keep: bool,
        gradients: WeightGradients,
    ) -> Tensor:
        hidden, active = glu(tokens, weights, w_in, rows, activation, keep)
        ctx.activation, ctx.gradients = activation, gradients
        ctx.save_for_backward(tokens, weights, w_in, w_out, hidden, *rows)
        results = product(active, w_out.mT, rows)
        del active
        with record_function("combine"):
            return sum_by_token(results, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, w_in, w_out, hidden, *indices = ctx.saved_tensors
        rows, grad = Rows(*indices), grad.contiguous()
        for_tokens, _, for_w_in, for_w_out = ctx.needs_input_grad[:4]
        grad_tokens = None
        with torch.cuda.device_of(grad):
            grad_hidden, grad_weights, active = glu_backward(
                grad, weights, w_out, hidden, rows, ctx.activation
            )
            wanted = (grad_hidden if for_w_in else None), (active if for_w_out else None)
            by_matrices = ctx.gradients(
                partial(_by_matrices, tokens, grad, rows, w_in.shape, *wanted)
            )
            del active, wanted
            if for_tokens:
                grad_rows = product(grad_hidden, w_in.flatten(1, 2), rows)
                del grad_hidden
                with record_function("dispatch"):
                    grad_tokens = sum_by_token(grad_rows, rows)
        return grad_tokens, grad_weights, *by_matrices, None, None, None, None


def _check_dtypes(tokens: Tensor, w_in: Tensor, w_out: Tensor) -> None:
    if tokens.dtype not in TILES or not tokens.dtype == w_in.dtype == w_out.dtype:
        raise TypeError(
            "the Triton kernels need tokens and matrices all in fp32, all in fp16 or all in bf16, "
            f"not {tokens.dtype}, {w_in.dtype} and {w_out.dtype}"
        )
    if tokens.dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
        raise TypeError("Triton's interpreter multiplies bf16 wrongly: use fp32 or fp16")


def triton_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    num_pairs: int | None,
    w_in: Tensor,
    w_out: Tensor,
    activation: str,
    postponed: Postponed | None = None,
) -> Tensor:
    """[T, H] -> [T, H] through w_in [E, 1 or 2, W, H] and w_out [E, H, W]. Needs a token.

    `num_pairs` counts the ids that are not -1, and is not 0. With None, the buffers have room for
    all T x K pairs, but only the real ones are computed.
    """
    _check_dtypes(tokens, w_in, w_out)
    num_rows = expert_ids.numel() if num_pairs is None else num_pairs
    inputs = [tensor.contiguous() for tensor in (tokens, weights, w_in, w_out)]
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    with torch.cuda.device_of(tokens):  # Triton launches on the current device
        with record_function("dispatch"):
            rows = sort_by_expert(expert_ids, len(w_in), num_rows, TILES[tokens.dtype].glu.m)
        gradients = WeightGradients(postponed, *inputs[2:])
        return _TritonExperts.apply(*inputs, rows, activation, keep, gradients)
