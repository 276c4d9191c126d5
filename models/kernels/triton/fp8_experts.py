"""The experts' forward GEMMs and dgrads in FP8, for the autograd function in `experts.py`."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from meshmoe.models.kernels.activations import GLU
from meshmoe.models.kernels.fp8.cast import Fp8, Fp8Cast
from meshmoe.models.kernels.fp8.matmul import Fp8Matmul, Gemm
from meshmoe.models.kernels.triton.fp8_glu import Routed, routed_glu, routed_glu_backward
from meshmoe.models.kernels.triton.fp8_matmul import RowTiles, fp8_matmul
from meshmoe.models.kernels.triton.sort import ExpertRows


@dataclass(frozen=True)
class Fp8Gemms:
    """Has the methods of `experts.Gemms`. A GEMM on tokens gathers them, in FP8, as it loads."""

    glu: GLU
    width: int
    in_matmul: Fp8Matmul
    out_matmul: Fp8Matmul

    @property
    def _fused_cast(self) -> Fp8Cast | None:
        """The cast that the GLU does itself. None: it needs padding, or another rank's values."""
        cast = self.out_matmul.cast
        return cast if cast.is_local(self.out_matmul.inputs, self.width) else None

    def _gemm(self, rows: ExpertRows, *, gathers: bool, bias: Tensor | None = None) -> Gemm:
        tiles = RowTiles(rows.tiles, len(rows.slot_of_row))
        if gathers:
            tiles = tiles._replace(slot_of_row=rows.slot_of_row, top_k=rows.row_of_slot.shape[1])
        return partial(fp8_matmul, rows=tiles, blockwise=self.in_matmul.cast.blockwise, bias=bias)

    def up(
        self,
        tokens: Tensor,
        weights: Tensor,
        w_in: Tensor,
        b_in: Tensor | None,
        rows: ExpertRows,
        needs: tuple[bool, bool],
    ) -> tuple[Tensor | None, Tensor | Fp8 | None]:
        matmul = self.in_matmul
        bias = None if b_in is None else matmul.outputs.pad(b_in, -1, matmul.cast.multiple)
        gemm = self._gemm(rows, gathers=True, bias=bias)
        hidden = matmul.run(gemm, tokens, w_in.flatten(1, 2), dgrad=False)
        routed = Routed(weights, rows.slot_of_row, rows.tiles)
        return hidden, routed_glu(hidden, self.glu, self._fused_cast, routed) if needs[1] else None

    def down(self, active: Tensor | Fp8, w_out: Tensor, rows: ExpertRows) -> Tensor:
        return self.out_matmul.run(self._gemm(rows, gathers=False), active, w_out, dgrad=False)

    def down_backward(
        self, grad: Tensor, weights: Tensor, w_out: Tensor, hidden: Tensor, rows: ExpertRows
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_active = self.out_matmul.run(self._gemm(rows, gathers=True), grad, w_out, dgrad=True)
        routed = Routed(weights, rows.slot_of_row, rows.tiles)
        return routed_glu_backward(grad_active, hidden, self.glu, self._fused_cast, routed)

    def up_dgrad(self, grad_hidden: Tensor, w_in: Tensor, rows: ExpertRows) -> Tensor:
        gemm = self._gemm(rows, gathers=False)
        return self.in_matmul.run(gemm, grad_hidden, w_in.flatten(1, 2), dgrad=True)
