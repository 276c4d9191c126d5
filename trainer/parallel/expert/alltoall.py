"""The default dispatcher: tokens go to their experts by all_to_all (GShard; Lepikhin et al., 2020).

    dispatch   exchange the split sizes, permute the tokens by rank, start the all_to_all
    compute    wait for it, run the local experts, start the all_to_all back
    combine    wait for that, and unpermute: sum each token's rows

A token is sent once to each rank that holds any of its experts, not once for each expert, and comes
back already summed over that rank's experts. With several chunks (`ep_plan=mc2`), the experts
compute one chunk while the next arrives and the previous one leaves.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.kernels.permute import Permutation
from meshmoe.models.moe.backends import Backend, Matrices, Routing
from meshmoe.models.moe.dispatcher import Dispatcher
from meshmoe.models.recomputation import once
from meshmoe.trainer.parallel.expert.async_collective import AsyncCollective, Wait, in_fp8, waiting
from meshmoe.trainer.parallel.expert.routing import (
    ExpertSlots,
    PermutationPlan,
    pack,
    plan_permutation,
)
from meshmoe.trainer.parallel.mesh import Axis


class _Chunk(NamedTuple):
    """The sizes and the permutation of one chunk of the local tokens."""

    num_tokens: int
    permutation: Permutation  # from its tokens to rows sorted by destination rank
    input_splits: list[int]  # rows sent to each rank
    output_splits: list[int]  # rows received from each rank
    num_pairs: int  # the (token, expert) pairs that arrive here


@dataclass
class _Dispatched:
    chunks: list[_Chunk]
    in_flight: list[AsyncCollective]  # the next chunk's tokens and packed routing
    later: Iterator[list[AsyncCollective]]  # advancing it starts another chunk's all_to_alls


_Computed = list[AsyncCollective]


class AllToAll(Dispatcher[_Dispatched, _Computed]):
    """Dispatches over `axis` in this many `chunks`. `kernel` is the value of `kernels.permute`."""

    is_asynchronous = True

    def __init__(self, axis: Axis, chunks: int = 1, kernel: str = "torch") -> None:
        self.axis, self.chunks, self.kernel = axis, chunks, kernel
        self._slots = ExpertSlots(axis.rank, axis.size)

    def dispatch(self, tokens: Tensor, routing: Routing, num_local_experts: int) -> _Dispatched:
        with record_function("dispatch"):
            chunks = self._plan(routing.expert_ids, num_local_experts)
            inputs, sizes = (tokens, pack(routing)), [chunk.num_tokens for chunk in chunks]
            # The backward pass of a split is a copy, even for one chunk.
            split = [tensor.split(sizes) if self.chunks > 1 else [tensor] for tensor in inputs]
            sends = map(self._send_chunk, chunks, *split)
            return _Dispatched(chunks, next(sends), sends)

    def compute(self, dispatched: _Dispatched, matrices: Matrices, backend: Backend) -> _Computed:
        returning = []
        for chunk in dispatched.chunks:
            with record_function("dispatch"):
                rows, packed = dispatched.in_flight
                dispatched.in_flight = next(dispatched.later, [])
                routing = self._slots.unpack(packed.wait(), len(matrices.w_out), chunk.num_pairs)
                tokens = rows.wait()
            out = backend(tokens, routing, matrices)
            with record_function("combine"):
                returning.append(self._return_chunk(chunk, out))
        return returning

    def combine(self, computed: _Computed) -> Tensor:
        with record_function("combine"):
            # These waits come last, so the backward pass starts all of their all_to_alls first.
            sums = [chunk.wait() for chunk in computed]
            return torch.cat(sums) if len(sums) > 1 else sums[0]

    def _plan(self, expert_ids: Tensor, experts_per_rank: int) -> list[_Chunk]:
        ids_by_chunk = expert_ids.tensor_split(self.chunks)
        plans = [
            plan_permutation(ids, experts_per_rank, self.axis.size, self.kernel)
            for ids in ids_by_chunk
        ]
        counts = once(lambda: self._exchange_counts(plans, expert_ids))
        return [
            _Chunk(len(ids), plan.row_map(sum(sent)), sent, received, sum(pairs))
            for ids, plan, (sent, _, received, pairs) in zip(
                ids_by_chunk, plans, counts, strict=True
            )
        ]

    def _exchange_counts(
        self, plans: list[PermutationPlan], expert_ids: Tensor
    ) -> list[list[list[int]]]:
        """Tell each rank how many rows and pairs it will get from this one."""
        counts = expert_ids.new_empty(2, self.axis.size, self.chunks, 2, dtype=torch.int64)
        outgoing, incoming = counts
        torch.stack([plan.counts for plan in plans], 1, out=outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.axis.group)
        return self._read(counts.permute(2, 0, 3, 1).flatten(1, 2), expert_ids)

    def _read(self, table: Tensor, expert_ids: Tensor) -> list[list[list[int]]]:
        """Copy the counts to the host, which is the layer's only sync.

        By chunk, they are the rows and pairs sent and the rows and pairs received, each by rank.
        A trace on fake tensors overrides this, and takes the sizes from `expert_ids`.
        """
        return table.tolist()

    def _send_chunk(self, chunk: _Chunk, tokens: Tensor, packed: Tensor) -> list[AsyncCollective]:
        send, give_back = partial(self._to_experts, chunk), partial(self._from_experts, chunk)
        return [
            AsyncCollective(tokens, in_fp8(send, self.fp8), give_back),
            AsyncCollective(packed, send, give_back),
        ]

    def _return_chunk(self, chunk: _Chunk, rows: Tensor) -> AsyncCollective:
        send, give_back = partial(self._to_experts, chunk), partial(self._from_experts, chunk)
        return AsyncCollective(rows, give_back, in_fp8(send, self.fp8))

    def _to_experts(self, chunk: _Chunk, tokens: Tensor) -> Wait:
        """Permute tokens, or the gradient of their outputs, and start sending the rows."""
        rows = chunk.permutation.move(tokens, inverse=False)
        return self._all_to_all(chunk.input_splits, chunk.output_splits, rows)

    def _from_experts(self, chunk: _Chunk, rows: Tensor) -> Wait:
        """Start sending rows back, to be summed by token. It is the transpose of `_to_experts`."""
        in_flight = [self._all_to_all(chunk.output_splits, chunk.input_splits, rows)]
        # The `pop` frees the rows that were sent, before the sum is allocated.
        return lambda: chunk.permutation.move(in_flight.pop()(), inverse=True)

    def _all_to_all(self, input_splits: list[int], output_splits: list[int], rows: Tensor) -> Wait:
        out, group = rows.new_empty(sum(output_splits), rows.shape[1]), self.axis.group
        work = dist.all_to_all_single(out, rows, output_splits, input_splits, group, async_op=True)
        return waiting(out, work)
