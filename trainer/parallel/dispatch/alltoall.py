"""A token travels once to each rank that holds any of its experts, and comes back summed."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from models.kernels.rows import RowMap
from models.moe.backends import Backend, Matrices, Routing
from trainer.parallel.mesh import Axis


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = received, sent, group
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None


class AllToAll:
    def __init__(self, axis: Axis) -> None:
        self.axis = axis

    def __call__(
        self, tokens: Tensor, routing: Routing, matrices: Matrices, backend: Backend
    ) -> Tensor:
        ranks, group, per_rank = self.axis.size, self.axis.group, len(matrices.w_out)
        ids, count = routing.expert_ids, len(tokens)
        homes = ids.div(per_rank, rounding_mode="floor")  # [T, K]; -1 stays -1
        pairs = ids.new_zeros(count, ranks + 1).scatter_add_(1, homes + 1, torch.ones_like(ids))
        pairs = pairs[:, 1:]  # [T, ranks]: how many of a token's experts each rank holds
        goes = pairs > 0

        sizes = ids.new_empty(2, ranks, 2)  # (out, in) x rank x (rows, pairs)
        sizes[0] = torch.stack([goes.sum(0), pairs.sum(0)], dim=1)
        dist.all_to_all_single(sizes[1], sizes[0], group=group)
        (sent, _), (received, pairs_received) = sizes.mT.tolist()  # the layer's one host sync

        home, token = torch.nonzero_static(goes.T, size=sum(sent)).unbind(1)
        row_map = RowMap.of(
            goes, token * ranks + home, torch.arange(len(token), device=ids.device), token
        )
        there = homes[token] == home[:, None]
        local_ids = (ids[token] % per_rank).where(there, -1)
        # Ids ride with the weights, as floats, which is exact and saves a collective.
        choices = torch.cat([local_ids.float(), row_map.spread(routing.weights.float())], dim=1)

        rows = _Exchange.apply(row_map.spread(tokens), sent, received, group)
        local_ids, weights = _Exchange.apply(choices, sent, received, group).chunk(2, dim=1)
        out = backend(rows, Routing(local_ids.long(), weights, sum(pairs_received)), matrices)
        return row_map.collect(_Exchange.apply(out, received, sent, group))
