"""From routing scores to expert ids: top-k, group limits and capacity. Nothing has a gradient."""

import torch
from torch import Tensor

from meshmoe.models.config import MoEConfig

TIE = 1e-5  # two correct runs may rank scores this close either way


def _group_scores(scores: Tensor, moe: MoEConfig) -> Tensor:
    """Score each group of experts by its best one or two: [..., E] -> [..., groups]."""
    grouped = scores.unflatten(-1, (moe.router.num_groups, -1))
    best = min(2 if moe.router.group_score == "top2" else 1, grouped.shape[-1])
    return grouped.topk(best).values.sum(-1)


def _mask_groups(group_mask: Tensor, scores: Tensor) -> Tensor:
    """Set the scores of the experts outside `group_mask` to -inf."""
    grouped = scores.unflatten(-1, (group_mask.shape[-1], -1))
    return grouped.where(group_mask[..., None], -torch.inf).flatten(-2)


def top_experts(scores: Tensor, moe: MoEConfig) -> Tensor:
    """Choose the top-k experts: [..., E] -> [..., K].

    With groups, they come from a token's best groups, as in DeepSeek-V3's node-limited routing.
    """
    if moe.router.num_groups > 1:
        group_scores = _group_scores(scores, moe)
        best = group_scores.topk(moe.router.top_groups).indices
        group_mask = torch.zeros_like(group_scores, dtype=torch.bool).scatter_(-1, best, True)
        scores = _mask_groups(group_mask, scores)
    return scores.topk(moe.top_k).indices


def round_robin(token_numbers: Tensor, moe: MoEConfig) -> Tensor:
    """Assign consecutive tokens to consecutive experts, for `force_balance`: [...] -> [..., K]."""
    slots = torch.arange(moe.top_k, device=token_numbers.device)
    return (token_numbers[..., None] * moe.top_k + slots) % moe.num_experts


def replay_gap(scores: Tensor, forced: Tensor, moe: MoEConfig) -> Tensor:
    """Return by how much an expert or group that `forced` left out beats one that it chose.

    `verify` forces the reference's choices on a layout, and requires this to be within `TIE`.
    """
    gap = scores.new_zeros(())
    leads = scores.scatter(-1, forced, -torch.inf) - scores.gather(-1, forced).amin(
        -1, keepdim=True
    )
    if moe.router.num_groups > 1:
        group_scores = _group_scores(scores, moe)
        used = forced // (moe.num_experts // moe.router.num_groups)
        cutoff = group_scores.topk(moe.router.top_groups + 1).values[..., -2:]
        last_in, first_out = cutoff.split(1, -1)
        gap = gap.maximum((last_in - group_scores.gather(-1, used)).max())
        # A group near the cutoff may have been left out, and then its experts were no rivals. So
        # they lead by no more than their group does.
        group_leads = (group_scores - first_out).scatter_(-1, used, torch.inf)
        leads = leads.unflatten(-1, (moe.router.num_groups, -1)).minimum(group_leads[..., None])
    return gap.maximum(leads.max())


def within_capacity(choices: Tensor, scores: Tensor, token_mask: Tensor, moe: MoEConfig) -> Tensor:
    """Mask the choices [B, S, K] that are kept, when a full expert drops its lowest scores.

    The capacity factor is that of Switch Transformer (Fedus et al., 2021).
    """
    assert moe.capacity_factor is not None
    mean_load = token_mask.sum().double() * moe.top_k / moe.num_experts
    capacity = (mean_load * moe.capacity_factor - 1e-9).ceil()  # so that 1.1 x 10 gives 11
    # Padding gets a queue of its own, so it displaces no token. The earlier token wins a tie.
    queues = choices.where(token_mask[..., None], moe.num_experts).flatten()
    by_score = scores.flatten().argsort(descending=True, stable=True)
    queues, order = queues[by_score].sort(stable=True)
    position = torch.arange(len(queues), device=queues.device) - torch.searchsorted(queues, queues)
    kept = torch.empty_like(queues, dtype=torch.bool)
    kept.index_copy_(0, by_score[order], position < capacity)
    return kept.view_as(choices) & token_mask[..., None]
