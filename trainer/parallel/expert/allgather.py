"""Every rank gathers all tokens and runs its own experts; a reduce-scatter adds up the results."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.profiler import record_function

from meshmoe.models.moe.backends import Backend, Matrices, Routing
from meshmoe.models.moe.experts import Shared
from meshmoe.models.recomputation import once
from meshmoe.trainer import compat
from meshmoe.trainer.parallel.expert.routes import Unpacker, pack, pairs_by_rank
from meshmoe.trainer.parallel.expert.transfer import Transfer
from meshmoe.trainer.parallel.mesh import Axis


class AllGather:
    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self._unpack = Unpacker(axis.rank, axis.size)

    def __call__(
        self, tokens: Tensor, routing: Routing, matrices: Matrices, backend: Backend, shared: Shared
    ) -> Tensor:
        per_rank, count = len(matrices.w_out), len(tokens)
        with record_function("dispatch"):
            most, pairs = once(lambda: self._plan(routing.expert_ids, per_rank))
            rows, choices = tokens, pack(routing.expert_ids, routing.weights)
            if count < most:  # the collectives need equal parts; id -1 sends a row to no expert
                rows = F.pad(rows, (0, 0, 0, most - count))
                choices = F.pad(choices, (0, 0, 0, most - count), value=-1)
            arriving = [Transfer(part, self._gather, self._scatter) for part in (rows, choices)]
        extra = None if shared is None else shared(tokens)
        with record_function("dispatch"):
            rows, choices = (transfer.wait() for transfer in arriving)
        out = backend(rows, Routing(*self._unpack(choices, per_rank), pairs), matrices)
        with record_function("combine"):
            out = Transfer(out, self._scatter, self._gather).wait()
        if count < most:
            out = out[:count].clone()
        return out if extra is None else out + extra

    def _plan(self, expert_ids: Tensor, per_rank: int) -> tuple[int, int]:
        """The most tokens that a rank has, and the pairs that this rank will compute."""
        pairs = pairs_by_rank(expert_ids, per_rank, self.axis.size).sum(0)
        table, work = self._gather(torch.cat([pairs, pairs.new_full((1,), len(expert_ids))])[None])
        work.wait()
        *pairs_for, tokens = self._read(table.T, expert_ids)
        return max(tokens), sum(pairs_for[self.axis.rank])

    def _read(self, table: Tensor, expert_ids: Tensor) -> list[list[int]]:
        """The one host sync. The pairs for each rank, and then the tokens, by where they are."""
        return table.tolist()

    def _gather(self, rows: Tensor) -> tuple[Tensor, Any]:
        out = rows.new_empty(len(rows) * self.axis.size, rows.shape[1])
        return out, compat.all_gather(out, rows, group=self.axis.group, async_op=True)

    def _scatter(self, rows: Tensor) -> tuple[Tensor, Any]:
        out = rows.new_empty(len(rows) // self.axis.size, rows.shape[1])
        return out, compat.reduce_scatter(out, rows, group=self.axis.group, async_op=True)
