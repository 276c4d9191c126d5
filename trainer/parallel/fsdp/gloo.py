"""FSDP's reduce-scatter on gloo, whose own is an all-reduce of a copy, with twice the traffic."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.trainer.parallel.pipeline.p2p import P2PHandle


class PairwiseReduceScatter:
    """Sends each rank its chunk directly (pairwise exchange; Thakur et al., 2005).

    It has the interface of `FSDPModule.set_custom_reduce_scatter`, and always sums.
    """

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        rank, ranks = group.rank(), group.size()
        chunks = input_tensor.view(ranks, -1)
        output_tensor.copy_(chunks[rank])
        received = chunks[rank]  # FSDP does not read its input again
        for distance in range(1, ranks):
            target, source = (rank + distance) % ranks, (rank - distance) % ranks
            receiving = P2PHandle(received, dist.irecv(received, group=group, group_src=source))
            dist.send(chunks[target], group=group, group_dst=target)
            output_tensor += receiving.wait()
