"""The roofline cost of one launch. The rates are assumptions, fixed so that figures compare."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

DENSE_FLOPS, GROUPED_FLOPS, FP32_FLOPS = 680e12, 560e12, 45e12
FP8_GAIN = 2  # over the rates of bf16
ATTENTION_FLOPS, ATTENTION_BACKWARD_FLOPS = 580e12, 480e12
MEMORY_BANDWIDTH = 2.8e12
STRIDED, EMBEDDING_BAG = 0.65, 0.4  # fractions of that bandwidth
LINK_BANDWIDTH, LINK_LATENCY = 330e9, 20e-6
MIN_SECONDS = 2.5e-6  # of a launch

MEMORY_BOUND, HIDDEN = "memory-bound", "other collectives (hidden)"
DISPATCH = "dispatch and combine"

_NO_KERNEL = re.compile(
    "empty|new_empty|_unsafe_view|detach|_record|lift|split_with_sizes$|resize_"
)
_ONLY_WRITES = re.compile("zero|ones|^fill_$|full")
_GATHERS = {"index_select", "embedding", "gather", "index"}
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}


class Launch(NamedTuple):
    kind: str
    seconds: float
    bytes: float = 0  # counted only for what is memory-bound
    flops: float = 0


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Return the tensors' bytes, counting a broadcast dimension once."""
    return sum(
        math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step)
        * x.element_size()
        for x in tensors
    )


def memory_bound(size: float, efficiency: float = 1) -> Launch:
    """Return the cost of moving `size` bytes at a fraction of the memory bandwidth."""
    return Launch(MEMORY_BOUND, max(size / MEMORY_BANDWIDTH / efficiency, MIN_SECONDS), size)


def matmul(kind: str, flops: float, rate: float, size: float) -> Launch:
    """Return a matmul's cost: the longer of its arithmetic and its memory traffic."""
    return Launch(kind, max(flops / rate, size / MEMORY_BANDWIDTH, MIN_SECONDS), flops=flops)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def operator_launches(
    op: Any, args: Any, kwargs: dict[str, Any], result: Any, ranks: int, *, in_dispatcher: bool
) -> list[Launch]:
    """Return the launches of one torch operator.

    A collective spans `ranks` GPUs. A dispatcher's may be exposed, and any other counts as hidden.
    """
    name = op.overloadpacket.__name__
    if op.is_view or torch.Tag.inplace_view in op.tags or _NO_KERNEL.match(name):
        return []
    given = {key: value for key, value in kwargs.items() if key not in ("out", "grad_input")}
    inputs, outputs = _tensors((args, given)), _tensors(result)
    if op.namespace == "c10d":
        sent = max(bytes_of([x]) for x in inputs) * (ranks - 1) / ranks
        kind = DISPATCH if in_dispatcher else HIDDEN
        return [Launch(kind, sent / LINK_BANDWIDTH + LINK_LATENCY)]
    if name in _MATMULS:
        left, right = inputs[-2:]
        flops, size = 2 * left.numel() * right.shape[-1], bytes_of(inputs + outputs)
        if left.dtype == torch.float32:
            return [matmul("fp32 matmul", flops, FP32_FLOPS, size)]
        return [matmul("dense matmul", flops, DENSE_FLOPS, size)]
    if name == "_grouped_mm":
        flops = 2 * args[0].numel() * args[1].shape[-1]
        return [matmul("grouped GEMM", flops, GROUPED_FLOPS, bytes_of(inputs + outputs))]
    if name in ("_scaled_mm", "_scaled_grouped_mm"):
        kind, rate = (
            ("dense matmul", DENSE_FLOPS)
            if name == "_scaled_mm"
            else ("grouped GEMM", GROUPED_FLOPS)
        )
        flops = 2 * args[0].numel() * args[1].shape[-1]
        return [matmul(kind, flops, FP8_GAIN * rate, bytes_of(inputs + outputs))]
    if "attention" in name:
        return [_attention(name, args)]
    if name == "_fused_rms_norm_backward":  # a kernel for each gradient
        return [memory_bound(3 * bytes_of(inputs[:1])), memory_bound(bytes_of(inputs[:1]))]
    return [_memory_bound_operator(op, name, args, inputs, outputs)]


def _attention(name: str, args: Any) -> Launch:
    """Return the cost of causal attention: half of two matmuls forward, and of five backward."""
    backward = "backward" in name
    q = args[1 if backward else 0]
    flops = 2 * q.numel() * q.shape[2 if "dot_product" in name else 1] * (2.5 if backward else 1)
    rate = ATTENTION_BACKWARD_FLOPS if backward else ATTENTION_FLOPS
    return Launch("attention", flops / rate, flops=flops)


def _memory_bound_operator(
    op: Any, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]
) -> Launch:
    if name == "copy_":
        inputs = inputs[1:]
    elif _ONLY_WRITES.search(name):
        inputs = []
    moved = inputs + outputs
    size = bytes_of(moved)
    if name in _GATHERS:
        size = 2 * bytes_of(outputs)
    elif name.startswith("scatter_add"):
        size = 3 * bytes_of(inputs[-1:])
    elif name == "_fused_adamw_":  # four tensors, read and written
        size = 8 * bytes_of(args[0])
    if "embedding_bag" in name:
        return memory_bound(size, EMBEDDING_BAG)
    broadcasts = torch.Tag.pointwise in op.tags and len({x.shape for x in moved if x.ndim}) > 1
    strided = broadcasts or not all(x.is_contiguous() for x in moved)
    return memory_bound(size, STRIDED if strided else 1)
