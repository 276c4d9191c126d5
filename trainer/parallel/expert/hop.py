"""One hop of a dispatch: permute tokens by destination, and all_to_all them over one axis."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from meshmoe.models.kernels.fp8.cast import Fp8Cast
from meshmoe.models.kernels.permute import Permutation
from meshmoe.trainer.parallel.expert.async_collective import AsyncCollective, Wait, in_fp8, waiting
from meshmoe.trainer.parallel.expert.overlap import handing_over
from meshmoe.trainer.parallel.mesh import Axis


def all_to_all(axis: Axis, input_splits: list[int], output_splits: list[int], rows: Tensor) -> Wait:
    """Start sending so many rows to each rank, and receiving so many from each."""
    out = rows.new_empty(sum(output_splits), *rows.shape[1:])
    work = dist.all_to_all_single(out, rows, output_splits, input_splits, axis.group, async_op=True)
    return waiting(out, work)


class Hop(NamedTuple):
    """The route of some tokens. A token has one row for each rank that it visits."""

    axis: Axis
    permutation: Permutation  # from the tokens to rows sorted by destination rank
    input_splits: list[int]  # rows sent to each rank
    output_splits: list[int]  # rows received from each rank
    fp8: Fp8Cast | None
    overlaps: bool  # another micro-batch may compute while the rows are in flight

    def dispatch(self, tokens: Tensor, packed_routing: Tensor) -> list[AsyncCollective]:
        """Start sending the tokens and their routing."""
        return [
            AsyncCollective(tokens, in_fp8(self._to_experts, self.fp8), self._from_experts),
            AsyncCollective(packed_routing, self._to_experts, self._from_experts),
        ]

    def combine(self, rows: Tensor) -> AsyncCollective:
        """Start sending the outputs back, to be summed by token."""
        return AsyncCollective(rows, self._from_experts, in_fp8(self._to_experts, self.fp8))

    def _to_experts(self, tokens: Tensor) -> Wait:
        """Permute tokens, or the gradient of their outputs, and start sending the rows."""
        rows = self.permutation.move(tokens, inverse=False)
        wait = all_to_all(self.axis, self.input_splits, self.output_splits, rows)
        return handing_over(wait) if self.overlaps else wait

    def _from_experts(self, rows: Tensor) -> Wait:
        """Start sending rows back, and then unpermute. It is the transpose of `_to_experts`."""
        wait = all_to_all(self.axis, self.output_splits, self.input_splits, rows)
        in_flight = [handing_over(wait, ends_layer=True) if self.overlaps else wait]
        # The `pop` frees the rows that were sent, before the sum is allocated.
        return lambda: self.permutation.move(in_flight.pop()(), inverse=True)
