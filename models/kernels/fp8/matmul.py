"""A layer's `Matmul` in FP8, and the choice between torch's scaled matmuls and our own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshmoe.models.config.fp8 import FP8_BLOCK
from meshmoe.models.kernels.fp8 import precast
from meshmoe.models.kernels.fp8.cast import PLAIN, Dimension, Fp8, Fp8Cast
from meshmoe.models.kernels.matmul import STANDARD_MATMUL, Matmul

_MAX_GROUPS = 1023  # of torch's grouped GEMM

# Multiplies activations [R, K] by the transpose of a weight [N, K], or of a stack of them.
Gemm = Callable[[Fp8, Fp8], Tensor]


@dataclass(frozen=True)
class Fp8Matmul(Matmul):
    """Runs the forward GEMM and the dgrad in FP8. `inputs` and `outputs` are the weight's."""

    cast: Fp8Cast = field(default_factory=Fp8Cast)
    inputs: Dimension = PLAIN
    outputs: Dimension = PLAIN

    def forward(self, x: Tensor, weight: Tensor, offsets: Tensor | None = None) -> Tensor:
        return self._multiply(x, weight, offsets, dgrad=False)

    def dgrad(self, grad: Tensor, weight: Tensor, offsets: Tensor | None = None) -> Tensor:
        return self._multiply(grad, weight, offsets, dgrad=True)

    def _oriented(self, weight: Tensor, *, dgrad: bool) -> tuple[Tensor, Dimension, Dimension]:
        """Return the weight as [N, K] for a GEMM that reduces over K, then K's and N's layout."""
        return (
            (weight.mT, self.outputs, self.inputs) if dgrad else (weight, self.inputs, self.outputs)
        )

    def _multiply(
        self, x: Tensor, weight: Tensor, offsets: Tensor | None, *, dgrad: bool
    ) -> Tensor:
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        if self.cast.is_emulated or not len(rows):
            matrix, columns, outputs = self._oriented(weight, dgrad=dgrad)
            operands = self.cast.emulate(rows, columns), self.cast.emulate(matrix, columns, outputs)
            out = STANDARD_MATMUL.forward(*operands, offsets)
        else:
            gemm = functools.partial(scaled_matmul, self.cast, offsets=offsets)
            out = self.run(gemm, rows, weight, dgrad=dgrad)
        return out.view(*x.shape[:-1], out.shape[-1])

    def run(self, gemm: Gemm, x: Tensor | Fp8, weight: Tensor, *, dgrad: bool) -> Tensor:
        """Cast the operands of the forward GEMM or of the dgrad, and multiply them with `gemm`."""
        matrix, columns, outputs = self._oriented(weight, dgrad=dgrad)
        rows = x if isinstance(x, Fp8) else precast.quantized(x, self.cast, columns)
        out = gemm(rows, self.cast.quantize(matrix, columns, outputs))
        return outputs.unpad(out, -1, self.cast.multiple, matrix.shape[-2])


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major == 9


def _torch_has_blocks(a: Fp8) -> bool:
    """Return whether cuBLAS takes these block scales. It wants them in multiples of 4."""
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    aligned = len(a.codes) % 4 == 0 and a.codes.shape[1] % (4 * FP8_BLOCK) == 0
    return aligned and cuda >= (12, 9) and _is_hopper(a.codes.device)


def scaled_matmul(cast: Fp8Cast, a: Fp8, b: Fp8, offsets: Tensor | None = None) -> Tensor:
    """Return a @ b.T in bf16: by torch if `cast.kernel` says so and it has a kernel, else Triton.

    With `offsets`, b is a stack and the GEMM is grouped.
    """
    if torch.compiler.is_compiling():
        return _opaque_matmul(*a, *b, cast.blockwise, cast.kernel)
    bf16, in_torch = torch.bfloat16, cast.kernel == "torch"
    if in_torch and offsets is None and not cast.blockwise:
        return torch._scaled_mm(a.codes, b.codes.T, a.scales, b.scales.view(1, -1), out_dtype=bf16)
    if in_torch and offsets is None and _torch_has_blocks(a):
        scales = a.scales.T.contiguous().T, b.scales.T
        return torch._scaled_mm(a.codes, b.codes.T, *scales, out_dtype=bf16)
    has_grouped = not cast.blockwise and _is_hopper(a.codes.device) and len(b.codes) <= _MAX_GROUPS
    if in_torch and offsets is not None and has_grouped:
        scales = a.scales[..., 0], b.scales[..., 0]
        return torch._scaled_grouped_mm(a.codes, b.codes.mT, *scales, offsets, out_dtype=bf16)
    from meshmoe.models.kernels.triton.fp8_matmul import RowTiles, fp8_matmul

    tiles = None if offsets is None else RowTiles.of_offsets(offsets, len(a.codes))
    return fp8_matmul(a, b, tiles, blockwise=cast.blockwise)


@torch.library.custom_op("meshmoe::scaled_matmul", mutates_args=())
def _opaque_matmul(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, blockwise: bool, kernel: str
) -> Tensor:
    """The same as one operator, which the compiler calls and does not trace."""
    left, right = (Fp8(x.contiguous(), s.contiguous()) for x, s in ((a, a_scales), (b, b_scales)))
    return scaled_matmul(Fp8Cast(blockwise, kernel), left, right)


@_opaque_matmul.register_fake
def _(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, *_: object) -> Tensor:
    return a.new_empty(len(a), len(b), dtype=torch.bfloat16)
