"""Linear layers, and the fusing of several that read the same input."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from meshmoe.models.kernels.matmul import STANDARD_MATMUL, fused_linear, linear
from meshmoe.models.layers.module import Module, runs_only

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime

TENSOR_PARALLEL_AXES = "heads", "kv_heads", "width"


class Linear(Module):
    """A linear layer that computes in the precision of its input.

    Its axes make it column- or row-parallel, in the terms of Megatron-LM (Shoeybi et al., 2019):
    `Linear(heads=..., hidden=...)` is sharded by output, and `Linear(hidden=..., heads=...)` by
    input. The enclosing attention or MLP module gets the collectives.
    """

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor | None  # [rank, in]: see `meshmoe.models.adapters`
    lora_b: Tensor | None  # [out, rank]
    adaptable = True  # whether LoRA may give it those

    def __init__(self, *, bias: bool = False, **sizes: int) -> None:
        """`sizes` names the output axis, then the input axis."""
        super().__init__()
        self.declare("weight", sizes)
        self.register_parameter("bias", None)
        if bias:
            output_axis = next(iter(sizes))
            self.declare("bias", {output_axis: sizes[output_axis]}, constant=0.0)
        self.register_parameter("lora_a", None)
        self.register_parameter("lora_b", None)
        self.matmul = STANDARD_MATMUL
        self.bias_scale = self.lora_scale = 1.0

    def bind_runtime(self, runtime: "Runtime") -> None:
        # Row-parallel outputs are summed over the ranks, so each adds a fraction of the bias.
        if runtime.tensor_sharded and self.declared_specs["weight"].axes[1] in TENSOR_PARALLEL_AXES:
            self.bias_scale = 1 / runtime.tensor.size

    def forward(self, x: Tensor) -> Tensor:
        out = linear(x, self.matmul.weight(self.weight, x.dtype), self.matmul)
        out = _add_adapters(out, x, (self,))
        return out if self.bias is None else out.add(self.bias.to(x.dtype), alpha=self.bias_scale)


def _add_adapters(out: Tensor, x: Tensor, layers: tuple[Linear, ...]) -> Tensor:
    """Add the LoRA terms to the layers' concatenated outputs, in two GEMMs for all of them."""
    pairs = [(one.lora_a, one.lora_b) for one in layers]
    adapters = [(a, b) for a, b in pairs if a is not None and b is not None]
    if not adapters:
        return out
    a = torch.cat([a for a, _ in adapters]).to(x.dtype)
    b = torch.block_diag(*[b for _, b in adapters]).to(x.dtype)
    low_rank = x.flatten(0, -2) @ a.T
    return out.flatten(0, -2).addmm(low_rank, b.T, alpha=layers[0].lora_scale).view(out.shape)


def is_column_parallel(module: nn.Module) -> bool:
    """Return whether this is a `Linear` whose outputs are heads or width, as fused ones are."""
    return (
        isinstance(module, Linear)
        and module.declared_specs["weight"].axes[0] in TENSOR_PARALLEL_AXES
    )


def _can_fuse(layers: tuple[Linear, ...]) -> bool:
    first = layers[0]
    return all(
        runs_only(layer, Linear.forward)
        and layer.matmul is first.matmul
        and (layer.bias is None) == (first.bias is None)
        and (layer.lora_a is None) == (first.lora_a is None)
        for layer in layers
    )


def project_together(x: Tensor, *layers: Linear) -> Tensor:
    """Return the outputs of column-parallel layers, concatenated: fused QKV, or gate and up.

    It takes one GEMM, unless a layer has to be called because it does more than `Linear.forward`.
    """
    if not _can_fuse(layers):
        return torch.cat([layer(x).to(x.dtype) for layer in layers], -1)
    matmul = layers[0].matmul
    weights = [matmul.weight(layer.weight, x.dtype) for layer in layers]
    out = _add_adapters(fused_linear(x, *weights, matmul=matmul), x, layers)
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return out + torch.cat(biases).to(x.dtype) if biases else out
