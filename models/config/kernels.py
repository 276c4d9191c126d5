"""`KernelsConfig`: how the decoder's operations are computed. It changes no architecture."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class KernelsConfig:
    """Implementations of the fused operations. See [how auto chooses](gpu.md#kernel-selection)."""

    attention: Literal["auto", "torch", "cudnn", "flash", "flash3", "efficient"] = "auto"
    """The [attention kernel](gpu.md#attention) on a GPU. `torch` leaves the choice to SDPA."""
    norm: Literal["auto", "torch", "compiled", "triton"] = "auto"
    """RMSNorm, with the residual add before it."""
    rope: Literal["auto", "torch", "compiled", "triton"] = "auto"
    """QK norm and RoPE."""
    router: Literal["auto", "torch", "triton"] = "auto"
    """From the router's logits to its top-k experts, their weights and its auxiliary losses."""
    permute: Literal["auto", "torch", "triton"] = "auto"
    """The permute before the dispatch all-to-all, and the unpermute after the combine."""
    loss: Literal["auto", "torch", "triton"] = "auto"
    """Cross-entropy and its gradient."""
    linear_attention: Literal["auto", "torch", "fla"] = "auto"
    """The chunked recurrence of Gated DeltaNet and Mamba-2. `fla` is flash-linear-attention's."""
    fp8: Literal["auto", "torch", "triton", "emulated"] = "auto"
    """The [FP8 matmuls](fp8.md#kernels) and casts of `model.fc_type=fp8`."""
    optimizer: Literal["auto", "torch", "c", "triton"] = "auto"
    """The update, with `optimizer.state_dtype` or `master_dtype` below fp32. `c` is for a CPU."""
