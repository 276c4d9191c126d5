"""The all-gather dispatcher: every rank gets all tokens, and a reduce-scatter sums the outputs.

It needs no permutation before the collective, and sends no more than the all_to_all once most
tokens would visit every rank anyway.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.profiler import record_function

from meshmoe.models.moe.backends import Backend, Matrices, Routing
from meshmoe.models.moe.dispatcher import Dispatcher
from meshmoe.models.recomputation import once
from meshmoe.trainer import compat
from meshmoe.trainer.parallel.expert.async_collective import AsyncCollective, Wait, in_fp8, waiting
from meshmoe.trainer.parallel.expert.overlap import handing_over, to_host
from meshmoe.trainer.parallel.expert.routing import ExpertSlots, pack, pairs_by_rank
from meshmoe.trainer.parallel.mesh import Axis


class _Dispatched(NamedTuple):
    tokens: AsyncCollective
    packed_routing: AsyncCollective
    num_pairs: int  # that this rank computes
    num_tokens: int  # local ones, before padding
    experts_per_rank: int


class _Computed(NamedTuple):
    out: AsyncCollective
    num_tokens: int


class AllGather(Dispatcher[_Dispatched, _Computed]):
    """Dispatches over `axis`."""

    is_asynchronous = True

    def __init__(self, axis: Axis, overlaps: bool = False) -> None:
        self.axis, self.overlaps = axis, overlaps
        self._slots = ExpertSlots(axis.rank, axis.size)

    def dispatch(self, tokens: Tensor, routing: Routing, num_local_experts: int) -> _Dispatched:
        with record_function("dispatch"):
            max_tokens, num_pairs = once(lambda: self._plan(routing.expert_ids, num_local_experts))
            rows, packed = tokens, pack(routing)
            # The collectives need equal sizes. A padding row has the id -1, so it meets no expert.
            if padding := max_tokens - len(tokens):
                rows = F.pad(rows, (0, 0, 0, padding))
                packed = F.pad(packed, (0, 0, 0, padding), value=-1)
            return _Dispatched(
                AsyncCollective(rows, in_fp8(self._all_gather, self.fp8), self._reduce_scatter),
                AsyncCollective(packed, self._all_gather, self._reduce_scatter),
                num_pairs,
                len(tokens),
                num_local_experts,
            )

    def compute(self, dispatched: _Dispatched, matrices: Matrices, backend: Backend) -> _Computed:
        with record_function("dispatch"):
            tokens, packed = dispatched.tokens.wait(), dispatched.packed_routing.wait()
        routing = self._slots.unpack(packed, dispatched.experts_per_rank, dispatched.num_pairs)
        out = backend(tokens, routing, matrices)
        with record_function("combine"):
            returning = AsyncCollective(
                out, self._reduce_scatter, in_fp8(self._all_gather, self.fp8)
            )
        return _Computed(returning, dispatched.num_tokens)

    def combine(self, computed: _Computed) -> Tensor:
        with record_function("combine"):
            out = computed.out.wait()
        return out[: computed.num_tokens].clone() if computed.num_tokens < len(out) else out

    def _plan(self, expert_ids: Tensor, experts_per_rank: int) -> tuple[int, int]:
        """Return the most tokens that any rank has, and the pairs that this rank will compute."""
        pairs = pairs_by_rank(expert_ids, experts_per_rank, self.axis.size).sum(0)
        local_counts = torch.cat([pairs, pairs.new_full((1,), len(expert_ids))])
        table = local_counts.new_empty(self.axis.size, len(local_counts))
        compat.all_gather(table, local_counts[None], group=self.axis.group)
        *pairs_for, tokens = self._read(table.T, expert_ids)
        return max(tokens), sum(pairs_for[self.axis.rank])

    def _read(self, table: Tensor, expert_ids: Tensor) -> list[list[int]]:
        """Copy the counts to the host, which is the layer's only sync.

        They are the pairs for each rank, and then the tokens, each by source rank. A trace on fake
        tensors overrides this, and takes the sizes from `expert_ids`.
        """
        return to_host(table)

    def _all_gather(self, rows: Tensor) -> Wait:
        out = rows.new_empty(len(rows) * self.axis.size, rows.shape[1])
        wait = waiting(out, compat.all_gather(out, rows, group=self.axis.group, async_op=True))
        return handing_over(wait) if self.overlaps else wait

    def _reduce_scatter(self, rows: Tensor) -> Wait:
        out = rows.new_empty(len(rows) // self.axis.size, rows.shape[1])
        wait = waiting(out, compat.reduce_scatter(out, rows, group=self.axis.group, async_op=True))
        return handing_over(wait, ends_layer=True) if self.overlaps else wait
