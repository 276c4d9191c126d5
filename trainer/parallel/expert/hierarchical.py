"""The hierarchical dispatcher: a token crosses the network once for each node that needs it.

As in DeepSeek-V3 and DeepEP (DeepSeek-AI, 2024), it first goes to the rank of that node that has
the sender's local index. That rank passes it on to the node's ranks that hold its experts. The
combine retraces both hops, so a node's outputs are summed before they cross the network.
"""

from typing import NamedTuple

import numpy as np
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
from meshmoe.trainer.parallel.expert.routing import ExpertSlots, pack, plan_permutation
from meshmoe.trainer.parallel.mesh import Axis


class Splits(NamedTuple):
    """The rows that this rank sends and receives in each hop, and the pairs that it computes."""

    to_nodes: list[int]
    from_nodes: list[int]
    to_ranks: list[int]
    from_ranks: list[int]
    num_pairs: int


class _Dispatched(NamedTuple):
    across: Hop
    in_flight: list[AsyncCollective]
    splits: Splits
    experts_per_rank: int


class Hierarchical(Dispatcher[_Dispatched, AsyncCollective]):
    """Dispatches over `axis`, which is `across` nodes x `within` a node."""

    is_asynchronous = True

    def __init__(
        self, axis: Axis, across: Axis, within: Axis, kernel: str = "torch", overlaps: bool = False
    ) -> None:
        self.axis, self.across, self.within = axis, across, within
        self.kernel, self.overlaps = kernel, overlaps
        self._node_slots = ExpertSlots(across.rank, across.size)
        self._rank_slots = ExpertSlots(within.rank, within.size)

    def dispatch(self, tokens: Tensor, routing: Routing, num_local_experts: int) -> _Dispatched:
        with record_function("dispatch"):
            ids, per_node = routing.expert_ids, num_local_experts * self.within.size
            plan = plan_permutation(ids, per_node, self.across.size, self.kernel)
            splits = once(lambda: self._exchange_counts(ids, num_local_experts, plan.counts))
            permutation = plan.row_map(sum(splits.to_nodes))
            hop = Hop(self.across, permutation, *splits[:2], self.fp8, self.overlaps)
            return _Dispatched(hop, hop.dispatch(tokens, pack(routing)), splits, num_local_experts)

    def compute(
        self, dispatched: _Dispatched, matrices: Matrices, backend: Backend
    ) -> AsyncCollective:
        splits, per_rank, ranks = dispatched.splits, dispatched.experts_per_rank, self.within.size
        with record_function("dispatch"):
            tokens, packed = (one.wait() for one in dispatched.in_flight)
            routing = self._node_slots.unpack(packed, per_rank * ranks, None)
            plan = plan_permutation(routing.expert_ids, per_rank, ranks, self.kernel)
            permutation = plan.row_map(sum(splits.to_ranks))
            # Not overlapped: the other micro-batch's compute goes to the slower, inter-node hop.
            hop = Hop(self.within, permutation, splits.to_ranks, splits.from_ranks, self.fp8, False)
            tokens, packed = (one.wait() for one in hop.dispatch(tokens, pack(routing)))
            routing = self._rank_slots.unpack(packed, per_rank, splits.num_pairs)
        out = backend(tokens, routing, matrices)
        with record_function("combine"):
            return dispatched.across.combine(hop.combine(out).wait())

    def combine(self, computed: AsyncCollective) -> Tensor:
        with record_function("combine"):
            return computed.wait()

    def _exchange_counts(self, expert_ids: Tensor, per_rank: int, by_node: Tensor) -> Splits:
        """Learn the split sizes of both hops from one exchange.

        Each rank is told the rows for every rank of its node, the rows for the node, and its pairs.
        """
        nodes, ranks = self.across.size, self.within.size
        by_rank = plan_permutation(expert_ids, per_rank, self.axis.size, self.kernel).counts
        rows, pairs = by_rank.view(nodes, ranks, 2).unbind(2)
        table = by_rank.new_empty(2, nodes, ranks, ranks + 2)
        outgoing, incoming = table
        for_node = torch.cat([rows, by_node[:, :1]], 1)[:, None].expand(-1, ranks, -1)
        torch.cat([for_node, pairs[..., None]], 2, out=outgoing)
        dist.all_to_all_single(
            incoming.flatten(0, 1), outgoing.flatten(0, 1), group=self.axis.group
        )
        return self._read(table, expert_ids)

    def _read(self, table: Tensor, expert_ids: Tensor) -> Splits:
        """Copy the counts to the host, which is the layer's only sync.

        A trace on fake tensors overrides this, and takes the sizes from `expert_ids`.
        """
        (outgoing, incoming), local = np.array(to_host(table)), self.within.rank
        return Splits(
            to_nodes=outgoing[:, 0, -2].tolist(),
            from_nodes=incoming[:, local, -2].tolist(),
            to_ranks=incoming[:, local, :-2].sum(0).tolist(),
            from_ranks=incoming[:, :, local].sum(0).tolist(),
            num_pairs=int(incoming[..., -1].sum()),
        )
