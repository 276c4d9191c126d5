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
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.moe.backends import Backend, Matrices, Routing
from meshmoe.models.moe.dispatcher import Dispatcher
from meshmoe.models.recomputation import once
from meshmoe.trainer.parallel.expert.async_collective import AsyncCollective
from meshmoe.trainer.parallel.expert.hop import Hop
from meshmoe.trainer.parallel.expert.overlap import to_host
from meshmoe.trainer.parallel.expert.routing import (
    ExpertSlots,
    PermutationPlan,
    pack,
    plan_permutation,
)
from meshmoe.trainer.parallel.mesh import Axis


class _Chunk(NamedTuple):
    """One chunk of the local tokens."""

    num_tokens: int
    hop: Hop
    num_pairs: int  # the (token, expert) pairs that arrive here


@dataclass
class _Dispatched:
    chunks: list[_Chunk]
    in_flight: list[AsyncCollective]  # the next chunk's tokens and packed routing
    later: Iterator[list[AsyncCollective]]  # advancing it starts another chunk's all_to_alls
    experts_per_rank: int


_Computed = list[AsyncCollective]


class AllToAll(Dispatcher[_Dispatched, _Computed]):
    """Dispatches over `axis` in this many `chunks`. `kernel` is the value of `kernels.permute`."""

    is_asynchronous = True

    def __init__(
        self, axis: Axis, chunks: int = 1, kernel: str = "torch", overlaps: bool = False
    ) -> None:
        self.axis, self.chunks, self.kernel, self.overlaps = axis, chunks, kernel, overlaps
        self._slots = ExpertSlots(axis.rank, axis.size)

    def dispatch(self, tokens: Tensor, routing: Routing, num_local_experts: int) -> _Dispatched:
        with record_function("dispatch"):
            chunks = self._plan(routing.expert_ids, num_local_experts)
            inputs, sizes = (tokens, pack(routing)), [chunk.num_tokens for chunk in chunks]
            # The backward pass of a split is a copy, even for one chunk.
            split = [tensor.split(sizes) if self.chunks > 1 else [tensor] for tensor in inputs]
            sends = map(Hop.dispatch, (chunk.hop for chunk in chunks), *split)
            return _Dispatched(chunks, next(sends), sends, num_local_experts)

    def compute(self, dispatched: _Dispatched, matrices: Matrices, backend: Backend) -> _Computed:
        returning, per_rank = [], dispatched.experts_per_rank
        for chunk in dispatched.chunks:
            with record_function("dispatch"):
                rows, packed = dispatched.in_flight
                dispatched.in_flight = next(dispatched.later, [])
                routing = self._slots.unpack(packed.wait(), per_rank, chunk.num_pairs)
                tokens = rows.wait()
            out = backend(tokens, routing, matrices)
            with record_function("combine"):
                returning.append(chunk.hop.combine(out))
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
        chunks = []
        for ids, plan, (sent, _, received, pairs) in zip(ids_by_chunk, plans, counts, strict=True):
            hop = Hop(self.axis, plan.row_map(sum(sent)), sent, received, self.fp8, self.overlaps)
            chunks.append(_Chunk(len(ids), hop, sum(pairs)))
        return chunks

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
        return to_host(table)
