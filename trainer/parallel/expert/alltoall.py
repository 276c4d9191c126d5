"""A token travels once to each rank that holds any of its experts, and comes back summed.

With several chunks (`mc2`), the experts work on one while the next arrives and the last leaves.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.kernels.rows import Permutation
from meshmoe.models.moe.backends import Backend, Matrices, Routing
from meshmoe.models.moe.experts import Shared
from meshmoe.models.recomputation import once
from meshmoe.trainer.parallel.expert.permute import PermutationPlan, plan_permutation
from meshmoe.trainer.parallel.expert.routes import Unpacker, pack
from meshmoe.trainer.parallel.expert.transfer import Transfer
from meshmoe.trainer.parallel.mesh import Axis


class _Route(NamedTuple):
    """One chunk's dispatch and combine."""

    tokens: int
    row_map: Permutation  # from its tokens to rows sorted by rank
    sent: list[int]  # rows, by rank
    received: list[int]
    pairs: int  # the (token, expert) pairs that arrive


class AllToAll:
    def __init__(self, axis: Axis, chunks: int = 1, kernel: str = "torch") -> None:
        """`kernel` is that of `kernels.permute`."""
        self.axis, self.chunks, self.kernel = axis, chunks, kernel
        self._unpack = Unpacker(axis.rank, axis.size)

    def __call__(
        self, tokens: Tensor, routing: Routing, matrices: Matrices, backend: Backend, shared: Shared
    ) -> Tensor:
        per_rank = len(matrices.w_out)
        with record_function("dispatch"):
            routes = self._plan(routing.expert_ids, per_rank)
            wholes = tokens, pack(routing.expert_ids, routing.weights)
            sizes = [route.tokens for route in routes]
            # The backward pass of a split is a copy, even of one part.
            parts = [whole.split(sizes) if self.chunks > 1 else [whole] for whole in wholes]
            departures = (
                [self._send(way.row_map.permute(part), way.sent, way.received) for part in chunk]
                for way, *chunk in zip(routes, *parts, strict=True)
            )
            arriving, returning = next(departures), []
        extra = None if shared is None else shared(tokens)
        for route in routes:
            with record_function("dispatch"):
                (rows, choices), arriving = arriving, next(departures, [])
                routed = Routing(*self._unpack(choices.wait(), per_rank), route.pairs)
                arrived = rows.wait()
            out = backend(arrived, routed, matrices)
            with record_function("combine"):
                returning.append(self._send(out, route.received, route.sent))
        with record_function("combine"):
            # These waits come last, so the backward pass starts all of these transfers first.
            sums = [
                r.row_map.unpermute(way.wait()) for r, way in zip(routes, returning, strict=True)
            ]
            out = torch.cat(sums) if len(sums) > 1 else sums[0]
        return out if extra is None else out + extra

    def _plan(self, expert_ids: Tensor, per_rank: int) -> list[_Route]:
        chunks = expert_ids.tensor_split(self.chunks)
        plans = [plan_permutation(ids, per_rank, self.axis.size, self.kernel) for ids in chunks]
        table = once(lambda: self._exchange_counts(plans, expert_ids))
        return [
            _Route(len(ids), plan.row_map(sum(sent)), sent, received, sum(arriving))
            for ids, plan, (sent, _, received, arriving) in zip(chunks, plans, table, strict=True)
        ]

    def _exchange_counts(
        self, plans: list[PermutationPlan], expert_ids: Tensor
    ) -> list[list[list[int]]]:
        both = expert_ids.new_empty(2, self.axis.size, self.chunks, 2, dtype=torch.int64)
        leaving, coming = both
        torch.stack([plan.counts for plan in plans], 1, out=leaving)
        dist.all_to_all_single(coming, leaving, group=self.axis.group)
        return self._read(both.permute(2, 0, 3, 1).flatten(1, 2), expert_ids)

    def _read(self, table: Tensor, expert_ids: Tensor) -> list[list[list[int]]]:
        """The one host sync. By chunk: the rows and pairs that leave, and that come, by rank."""
        return table.tolist()

    def _send(self, rows: Tensor, sent: list[int], received: list[int]) -> Transfer:
        there, back = (
            partial(self._exchange, sent, received),
            partial(self._exchange, received, sent),
        )
        return Transfer(rows, there, back)

    def _exchange(self, sent: list[int], received: list[int], rows: Tensor) -> tuple[Tensor, Any]:
        out, group = rows.new_empty(sum(received), rows.shape[1]), self.axis.group
        return out, dist.all_to_all_single(out, rows, received, sent, group=group, async_op=True)
