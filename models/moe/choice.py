"""From scores to expert ids. Nothing here has a gradient."""

import torch
from torch import Tensor

from meshmoe.models.config import MoEConfig

TIE = 1e-5  # scores this close may be ranked either way by two correct runs


def _group_scores(scores: Tensor, moe: MoEConfig) -> Tensor:
    """[..., E] -> [..., groups]"""
    grouped = scores.unflatten(-1, (moe.router.num_groups, -1))
    best = min(2 if moe.router.group_score == "top2" else 1, grouped.shape[-1])
    return grouped.topk(best).values.sum(-1)


def _only_in(groups: Tensor, scores: Tensor) -> Tensor:
    """The scores of experts outside `groups` (a mask) become -inf."""
    return (
        scores.unflatten(-1, (groups.shape[-1], -1))
        .where(groups[..., None], -torch.inf)
        .flatten(-2)
    )


def top_experts(scores: Tensor, moe: MoEConfig) -> Tensor:
    """[..., E] -> [..., K], from a token's best groups if there are groups."""
    if moe.router.num_groups > 1:
        ranked = _group_scores(scores, moe)
        best = ranked.topk(moe.router.top_groups).indices
        scores = _only_in(
            torch.zeros_like(ranked, dtype=torch.bool).scatter_(-1, best, True), scores
        )
    return scores.topk(moe.top_k).indices


def in_turn(token_numbers: Tensor, moe: MoEConfig) -> Tensor:
    """[...] -> [..., K]: consecutive tokens go round the experts."""
    slots = torch.arange(moe.top_k, device=token_numbers.device)
    return (token_numbers[..., None] * moe.top_k + slots) % moe.num_experts


def replay_gap(scores: Tensor, forced: Tensor, moe: MoEConfig) -> Tensor:
    """By how much the best expert or group that `forced` passed over beats one that it took."""
    gap = scores.new_zeros(())
    rivals = scores.scatter(-1, forced, -torch.inf)
    if moe.router.num_groups > 1:
        ranked = _group_scores(scores, moe)
        used = forced // (moe.num_experts // moe.router.num_groups)
        last_in, first_out = ranked.topk(moe.router.top_groups + 1).values[..., -2:].split(1, -1)
        gap = gap.maximum((last_in - ranked.gather(-1, used)).max())
        # A group on the edge may have been left out, and then its experts were no rivals.
        rivals = _only_in((ranked > first_out + TIE).scatter_(-1, used, True), rivals)
    return gap.maximum((rivals.amax(-1) - scores.gather(-1, forced).amin(-1)).max())


def within_capacity(choices: Tensor, scores: Tensor, real: Tensor, moe: MoEConfig) -> Tensor:
    """Which choices [B, S, K] stand, when each expert keeps its best-scoring tokens."""
    assert moe.capacity_factor is not None
    share = real.sum().double() * moe.top_k / moe.num_experts
    capacity = (share * moe.capacity_factor - 1e-9).ceil()  # 1.1 x 10 is 11, not a little more
    # Padding queues apart, so it takes no one's place. Of equal scores, the earlier token stays.
    queues = choices.where(real[..., None], moe.num_experts).flatten()
    by_score = scores.flatten().argsort(descending=True, stable=True)
    queues, order = queues[by_score].sort(stable=True)
    place = torch.arange(len(queues), device=queues.device) - torch.searchsorted(queues, queues)
    kept = torch.empty_like(queues, dtype=torch.bool).index_copy_(
        0, by_score[order], place < capacity
    )
    return kept.view_as(choices) & real[..., None]
