"""Runs our experts through MegaBlocks' dropless MoE (Gale et al., 2022), with our router.

Its layer is built on the meta device and has no weights of its own: each call passes in ours.
"""

import importlib
import os
import warnings
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from meshmoe.models.config import ModelConfig
from meshmoe.models.kernels.activations import GLU
from meshmoe.models.kernels.adapted_experts import Block, in_one_block
from meshmoe.models.kernels.permute import RowMap
from meshmoe.models.moe.backends import Backend, Matrices, Routing, no_tokens
from meshmoe.models.moe.dispatcher import LocalDispatcher
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.mesh import Axis

_INSTALL = (
    "With nvcc on the path: pip install --no-deps --no-build-isolation megablocks==0.10.0 "
    "stanford-stk==0.7.1 grouped_gemm (docs/moe.md has the details). Or use ep_plan=alltoall."
)
_BLOCK = 128  # it takes the logarithm of the width over this, which must be at least 1


def require_megablocks(device_type: str, precisions: set[str]) -> None:
    """Refuse a run that MegaBlocks could not do. Nothing falls back."""
    for package in ("triton", "stk", "megablocks", "grouped_gemm"):
        try:
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(package)
        except (ImportError, OSError, RuntimeError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise UserError(
                f"ep_plan.backend=megablocks cannot import {package}: {cause}.\n{_INSTALL}"
            ) from None
    if device_type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("MegaBlocks' kernels need a GPU. To rehearse, use ep_plan=alltoall.")
    if device_type != "cpu" and precisions != {"bf16"}:
        raise UserError(
            f"MegaBlocks' grouped GEMMs are bf16 only, and this run has "
            f"{' and '.join(sorted(precisions))}. Use precision=bf16, or ep_plan=alltoall."
        )


class _GmmBlock(Block):
    """Multiplies with the `grouped_gemm` package, which takes the group sizes on the host."""

    @cached_property
    def _sizes(self) -> Tensor:
        return self.counts.to("cpu", torch.int64)

    def _matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        from grouped_gemm import ops

        transposed = not matrices.is_contiguous()
        return ops.gmm(x, matrices.mT if transposed else matrices, self._sizes, trans_b=transposed)


def _adapted_mlp(matrices: Matrices, rows: Tensor, tokens_per_expert: Tensor) -> Tensor:
    """Run adapted experts on MegaBlocks' sorted rows, each as a token with one expert."""
    counts = tokens_per_expert.to(rows.device, torch.int64)
    ids = torch.repeat_interleave(counts, output_size=len(rows))[:, None]
    routing = Routing(ids, torch.ones_like(ids, dtype=torch.float32), len(rows))
    if not len(rows):
        return no_tokens(rows, routing, matrices)
    sorted_rows = in_one_block(ids, len(rows), len(counts), _GmmBlock)
    # MegaBlocks saves the output, for the routing weights' gradient.
    return matrices._replace(needs_output=True).run_adapted(rows, routing.weights, sorted_rows)


class _Layer:
    def __init__(self, config: ModelConfig, experts: int, top_k: int, axis: Axis | None) -> None:
        from megablocks import Arguments, ParallelDroplessMLP

        arguments = Arguments(
            hidden_size=config.moe.latent_size or config.hidden_size,
            ffn_hidden_size=max(config.expert_width, _BLOCK),
            moe_num_experts=experts,
            moe_top_k=top_k,
            moe_expert_model_parallelism=axis is not None,
            expert_parallel_group=axis and axis.group,
            # Its own GLU wants gate and up apart, which would mean copying both on every call.
            mlp_type="mlp",
            activation_fn=GLU(config.moe.activation, 2 if config.moe.gated else 1).forward,
            mlp_impl="grouped",  # "sparse" refuses triton 3.2 and later
            moe_loss_weight=0,  # or its losses pile up in a global list
            bias=False,
            fp16=False,
            device=torch.device("meta"),
        )
        self._module: Any = ParallelDroplessMLP(arguments)
        # It would divide expert gradients by the expert-parallel size; ours are plain sums.
        self._module.mlp.gradient_scale = None

    def __call__(self, tokens: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
        inputs = tokens.contiguous(), None, routing.weights.contiguous(), routing.expert_ids
        if matrices.is_adapted:  # it permutes and dispatches, around an MLP of ours
            self._module.mlp.forward = partial(_adapted_mlp, matrices)
            try:
                return self._module(*inputs).clone()
            finally:
                del self._module.mlp.forward
        matrices.require_standard_gemms("megablocks")
        weights = {"mlp.w1": matrices.w_in.flatten(0, 2), "mlp.w2": matrices.w_out.mT.contiguous()}
        return functional_call(self._module, weights, inputs).clone()  # FSDP wants no view


class MegaBlocksDispatcher(LocalDispatcher):
    """MegaBlocks' own expert parallelism, which sends a token once for each of its experts.

    Its layer does not separate the phases, so both all_to_alls run inside `compute`.
    """

    def __init__(self, config: ModelConfig, axis: Axis | None) -> None:
        self._layer = _Layer(config, config.moe.num_experts, config.moe.top_k, axis)

    def compute(
        self, dispatched: tuple[Tensor, Routing], matrices: Matrices, backend: Backend
    ) -> Tensor:
        return self._layer(*dispatched, matrices)


def megablocks_backend(config: ModelConfig, experts: int) -> Backend:
    """Return MegaBlocks as a backend for our dispatchers.

    It has no id for another rank's expert, so each (token, expert) pair becomes a top-1 token.
    """
    layer = _Layer(config, experts, 1, None)

    def megablocks(tokens: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
        if not (count := routing.count_pairs()):
            return no_tokens(tokens, routing, matrices)
        used = routing.expert_ids >= 0
        slots = torch.nonzero_static(used.flatten(), size=count)[:, 0]
        rows = torch.arange(count, device=slots.device)
        row_map = RowMap.of(used, slots, rows, slots // used.shape[1])
        ids, weights = (part.flatten()[slots, None] for part in routing[:2])
        return row_map.unpermute(
            layer(row_map.permute(tokens), Routing(ids, weights, count), matrices)
        )

    return megablocks
