"""Large fp32 matmuls on an AMD CPU with AVX-512, where oneDNN is faster than torch's MKL."""

import torch
from torch import Tensor, nn

_FEWEST_ROWS = 128
_FEWEST_MULTIPLY_ADDS = 1 << 27


def _has_faster_onednn() -> bool:
    cpu = torch.cpu.get_capabilities()
    is_amd = cpu.get("cpu_name", "").startswith("AMD")
    return is_amd and cpu.get("avx512_f", False) and torch.backends.mkldnn.is_available()


_HAS_FASTER_ONEDNN = _has_faster_onednn()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Return whether oneDNN takes left [..., K] @ right [K, N], and is the faster."""
    if not _HAS_FASTER_ONEDNN or torch.compiler.is_compiling():
        return False
    for x in (left, right):
        if type(x) not in (Tensor, nn.Parameter) or not x.is_cpu or x.dtype != torch.float32:
            return False
    rows = left.shape[:-1].numel()
    if rows < _FEWEST_ROWS or rows * right.numel() < _FEWEST_MULTIPLY_ADDS:
        return False
    return left.is_contiguous() and (right.is_contiguous() or right.T.is_contiguous())


def gemm(left: Tensor, right: Tensor) -> Tensor:
    """Return left [..., K] @ right [K, N]. oneDNN has no derivative, so autograd gets torch's."""
    needs_grad = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if needs_grad or not _suits_onednn(left, right):
        return left @ right
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
