"""Gives dispatchers the counts of balanced routing, for traces whose tensors have no values."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshmoe.models.config import MoEConfig
from meshmoe.models.kernels.rehearsal import evenly
from meshmoe.models.moe import top_k
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.parallel.expert.allgather import AllGather
from meshmoe.trainer.parallel.expert.alltoall import AllToAll
from meshmoe.trainer.parallel.expert.hierarchical import Hierarchical, Splits
from meshmoe.trainer.parallel.expert.replicas import RedundantExperts
from meshmoe.trainer.parallel.expert.routing import pairs_by_rank

_SAMPLED_TOKENS = 1 << 15

Visits = Mapping[int, float]  # of so many ranks or nodes, how many a token visits on average
Read = Callable[[Tensor, Tensor], Any]  # stands in for a dispatcher's `_read`


def sampled_visits(moe: MoEConfig, layout: Layout) -> Visits:
    """Sample a router that favours no expert. Call it before tensors become fake."""
    if layout.expert == 1:
        return {}
    if moe.router.force_balance:
        ids = top_k.round_robin(torch.arange(moe.num_experts), moe)
    else:
        random = torch.Generator().manual_seed(0)
        scores = torch.rand(_SAMPLED_TOKENS, moe.num_experts, generator=random)
        ids = top_k.top_experts(scores, moe)
    return {
        size: float(pairs_by_rank(ids, moe.num_experts // size, size).count_nonzero() / len(ids))
        for size in (layout.expert, layout.size("expert_across"))
    }


def balanced_reads(dispatcher: Any, visits: Visits) -> Iterator[tuple[Any, Read]]:
    """Yield each dispatcher in a nest of them that reads counts, with a read of balanced ones."""
    if (read := _READS.get(type(dispatcher))) is not None:
        yield dispatcher, partial(read, dispatcher, visits)
    if hasattr(dispatcher, "inner"):
        yield from balanced_reads(dispatcher.inner, visits)


def _all_to_all(dispatcher: AllToAll, visits: Visits, table: Tensor, expert_ids: Tensor) -> Any:
    ranks, counts = dispatcher.axis.size, []
    for ids in expert_ids.tensor_split(dispatcher.chunks):
        rows, pairs = evenly(round(len(ids) * visits[ranks]), ranks), evenly(ids.numel(), ranks)
        counts.append([rows, pairs, rows, pairs])  # sent, and received
    return counts


def _all_gather(dispatcher: AllGather, visits: Visits, table: Tensor, ids: Tensor) -> Any:
    ranks = dispatcher.axis.size
    return [evenly(ids.numel(), ranks)] * ranks + [[len(ids)] * ranks]


def _hierarchical(dispatcher: Hierarchical, visits: Visits, table: Tensor, ids: Tensor) -> Any:
    nodes = dispatcher.across.size
    across = evenly(round(len(ids) * visits[nodes]), nodes)
    within = evenly(round(len(ids) * visits[dispatcher.axis.size]), dispatcher.within.size)
    return Splits(across, across, within, within, ids.numel())


def _replicas(dispatcher: RedundantExperts, visits: Visits, table: Tensor, ids: Tensor) -> Any:
    ranks, experts = table.shape
    return [evenly(ids.numel(), experts)] * ranks


_READS: dict[type, Callable[..., Any]] = {
    AllToAll: _all_to_all,
    AllGather: _all_gather,
    Hierarchical: _hierarchical,
    RedundantExperts: _replicas,
}
