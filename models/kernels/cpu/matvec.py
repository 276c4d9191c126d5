"""A matrix times one vector on a CPU, which is most of the work of decoding a token."""

import torch
from torch import Tensor
from torch.nn import functional as F


def linear_or_matvec(x: Tensor, weight: Tensor) -> Tensor:
    """Return `F.linear(x, weight)`, faster if x is one token on a CPU and needs no gradient."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return F.linear(x, weight)
    if not x.is_cpu or x.numel() != x.shape[-1]:
        return F.linear(x, weight)
    matvec = _matvec_on_all_cores if x.dtype == torch.float32 else _matvec_without_onednn
    return matvec(weight, x.reshape(-1)).view(*x.shape[:-1], len(weight))


def _matvec_on_all_cores(weight: Tensor, vector: Tensor) -> Tensor:
    """MKL's GEMV uses one core of an AMD CPU. A batched matmul gives each core some rows."""
    threads = torch.get_num_threads()
    if threads == 1 or len(weight) % threads:
        return torch.mv(weight, vector)
    columns = vector[None].T.expand(threads, -1, -1)  # other strides take a slower kernel
    return torch.bmm(weight.unflatten(0, (threads, -1)), columns)


def _matvec_without_onednn(weight: Tensor, vector: Tensor) -> Tensor:
    """torch's own 16-bit GEMV is faster than oneDNN's GEMM, which it would otherwise call."""
    onednn = torch.backends.mkldnn
    enabled, onednn.enabled = onednn.enabled, False  # type: ignore[assignment]
    try:
        return torch.mv(weight, vector)
    finally:
        onednn.enabled = enabled
