"""Fused routing: from logits to the top-k experts, their weights, and the auxiliary losses.

It covers softmax and sigmoid scores, and the expert bias and group-limited routing of DeepSeek-V3
(DeepSeek-AI, 2024). The forward pass routes tile by tile, and then reduces the tiles' statistics to
the load-balancing loss and the z-loss. The backward pass is one kernel, which adds the auxiliary
losses' gradients to that of the routing weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshmoe.models.config import MoEConfig
from meshmoe.models.kernels.triton.common import FUSE, row_tile, sum_partials

_TILE_ELEMENTS = 2048


@triton.jit
def _load_tile(
    logits: tl.tensor,
    token_mask: tl.tensor,
    length: int,
    E: tl.constexpr,
    T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> tuple:
    """Return this program's tokens [T, 1], which exist, which are not padding, and their logits."""
    positions = tl.program_id(0) * T + tl.arange(0, T)[:, None]
    tokens, exists = tl.program_id(1).to(tl.int64) * length + positions, positions < length
    experts = tl.arange(0, BLOCK_E)[None, :]
    tile = tl.load(logits + tokens * E + experts, mask=exists & (experts < E), other=0.0)
    counted = tl.load(token_mask + tokens, mask=exists, other=0) != 0
    return tokens, exists, counted, tl.where(experts < E, tile, -float("inf"))


@triton.jit
def _softmax(values: tl.tensor) -> tuple:
    """Return each row's softmax and log-sum-exp."""
    largest = tl.max(values, 1, keep_dims=True)
    exponentials = tl.exp(values - largest)
    total = tl.sum(exponentials, 1, keep_dims=True)
    return exponentials / total, largest + tl.log(total)


@triton.jit
def _scores(logits: tl.tensor, SIGMOID: tl.constexpr) -> tuple:
    """Return the scores, their logs up to a constant, the probabilities and the log-sum-exp.

    Normalising is a softmax of the log-scores, so it holds where the scores underflow.
    """
    probabilities, lse = _softmax(logits)
    if SIGMOID:
        scores = tl.sigmoid(logits)
        log_scores = tl.minimum(logits, 0.0) - tl.log(1 + tl.exp(-tl.abs(logits)))
        probabilities = _softmax(log_scores)[0]
    else:
        scores = probabilities
        log_scores = logits
    return scores, log_scores, probabilities, lse


@triton.jit
def _best(values: tl.tensor, allowed: tl.tensor) -> tuple:
    """Return each row's largest allowed value, and the first allowed column that has it."""
    columns = tl.arange(0, values.shape[1])[None, :]
    largest = tl.max(tl.where(allowed, values, -float("inf")), 1, keep_dims=True)
    candidates = tl.where(allowed & (values == largest), columns, values.shape[1])
    return largest, tl.min(candidates, 1, keep_dims=True)


@triton.jit
def _in_top_groups(
    preference: tl.tensor,
    allowed: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP2: tl.constexpr,
) -> tl.tensor:
    """Return a mask of the experts that lie in each token's TOP_GROUPS best groups."""
    experts = tl.arange(0, preference.shape[1])[None, :]
    ranked = tl.zeros(preference.shape, tl.float32)  # each expert holds its group's score
    for group in range(GROUPS):
        members = allowed & (experts // SIZE == group)
        score, best = _best(preference, members)
        if TOP2 and SIZE > 1:
            score += _best(preference, members & (experts != best))[0]
        ranked = tl.where(members, score, ranked)
    ranked = tl.where(ranked == ranked, ranked, float("inf"))
    remaining = allowed
    for _ in range(TOP_GROUPS):
        remaining &= experts // SIZE != _best(ranked, remaining)[1] // SIZE
    return allowed & ~remaining


@triton.jit(do_not_specialize=["length"])
def _route_kernel(
    logits: tl.tensor,
    token_mask: tl.tensor,
    bias: tl.tensor,
    forced: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    partials: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP2: tl.constexpr,
    length: int,
    scale: float,
    E: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Choose the top-k experts for a tile of one sequence, and sum the tile's statistics."""
    tokens, exists, counted, tile = _load_tile(logits, token_mask, length, E, BLOCK_T, BLOCK_E)
    experts, slots = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    scores, log_scores, probabilities, lse = _scores(tile, SIGMOID)

    preference = scores
    if bias is not None:
        preference += tl.load(bias + experts, mask=experts < E, other=0.0)
    # As in torch.topk, NaN ranks first. The ids stay valid, and the step is skipped for its loss.
    preference = tl.where(preference == preference, preference, float("inf"))
    allowed = tl.broadcast_to(experts < E, (BLOCK_T, BLOCK_E))
    if GROUPS > 1 and forced is None:
        allowed = _in_top_groups(preference, allowed, E // GROUPS, GROUPS, TOP_GROUPS, TOP2)

    weight_source = log_scores if RENORMALIZE else scores
    ids = tl.zeros((BLOCK_T, BLOCK_K), tl.int32)
    chosen = tl.zeros((BLOCK_T, BLOCK_K), tl.float32)
    taken = tl.zeros((BLOCK_T, BLOCK_E), tl.float32)
    for k in range(K):
        if forced is None:
            expert = _best(preference, allowed & (taken == 0))[1]
        else:
            expert = tl.load(forced + tokens * K + k, mask=exists, other=0).to(tl.int32)
        score = tl.sum(tl.where(experts == expert, weight_source, 0.0), 1, keep_dims=True)
        taken += (experts == expert).to(tl.float32)
        ids, chosen = tl.where(slots == k, expert, ids), tl.where(slots == k, score, chosen)
    if RENORMALIZE:
        chosen = _softmax(tl.where(slots < K, chosen, -float("inf")))[0]
    tl.store(choices + tokens * K + slots, ids, mask=exists & (slots < K))
    tl.store(weights + tokens * K + slots, chosen * scale, mask=exists & (slots < K))

    # This tile's sums, without padding: counts [E], probabilities [E], z-loss, entropy.
    partial = partials + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * (2 * E + 2)
    counts = tl.sum(tl.where(counted, taken, 0.0), 0, keep_dims=True)
    probability_sums = tl.sum(tl.where(counted, probabilities, 0.0), 0, keep_dims=True)
    tl.store(partial + experts, counts, mask=experts < E)
    tl.store(partial + E + experts, probability_sums, mask=experts < E)
    tl.store(partial + 2 * E, tl.sum(tl.where(counted, lse * lse, 0.0)))
    entropy = -probabilities * tl.log(tl.where(probabilities > 0, probabilities, 1.0))
    tl.store(partial + 2 * E + 1, tl.sum(tl.where(counted, entropy, 0.0)))


@triton.jit(do_not_specialize=["batch", "pooled_stride"])
def _losses_kernel(
    sums: tl.tensor,
    pooled: tl.tensor,
    fractions: tl.tensor,
    counts: tl.tensor,
    losses: tl.tensor,
    batch: int,
    pooled_stride: int,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """Reduce the per-sequence statistics to tokens per expert and the auxiliary losses."""
    experts = tl.arange(0, BLOCK_E)
    mask, total = experts < E, tl.zeros((BLOCK_E,), tl.int64)
    balance = tl.zeros((BLOCK_E,), tl.float32)
    z_and_entropy = tl.zeros((2,), tl.float32)
    for sequence in range(batch):
        sequence_sums = sums + sequence * (2 * E + 2)
        pooled_counts = tl.load(pooled + sequence * pooled_stride + experts, mask=mask, other=0.0)
        fraction = pooled_counts / tl.maximum(tl.sum(pooled_counts), 1.0)
        tl.store(fractions + sequence * E + experts, fraction, mask=mask)
        total += tl.load(sequence_sums + experts, mask=mask, other=0.0).to(tl.int64)
        balance += fraction * tl.load(sequence_sums + E + experts, mask=mask, other=0.0)
        z_and_entropy += tl.load(sequence_sums + 2 * E + tl.arange(0, 2))
    tl.store(counts + experts, total, mask=mask)
    tl.store(losses, tl.sum(balance) * E)
    tl.store(losses + 1 + tl.arange(0, 2), z_and_entropy)
    tl.store(losses + 3, 0.0)


@triton.jit(do_not_specialize=["length"])
def _route_backward_kernel(
    logits: tl.tensor,
    token_mask: tl.tensor,
    choices: tl.tensor,
    fractions: tl.tensor,
    loss_scale: tl.tensor,
    grad_weights: tl.tensor,
    grad_logits: tl.tensor,
    balance_weight: float,
    z_weight: float,
    length: int,
    scale: float,
    E: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute grad_logits from the routing weights, the load-balancing loss and the z-loss."""
    tokens, exists, counted, tile = _load_tile(logits, token_mask, length, E, BLOCK_T, BLOCK_E)
    experts = tl.arange(0, BLOCK_E)[None, :]
    scores, log_scores, probabilities, lse = _scores(tile, SIGMOID)

    grad_scores = tl.zeros((BLOCK_T, BLOCK_E), tl.float32)
    taken = tl.zeros((BLOCK_T, BLOCK_E), tl.float32)
    for k in range(K):
        here = experts == tl.load(choices + tokens * K + k, mask=exists, other=0).to(tl.int32)
        grad = tl.load(grad_weights + tokens * K + k, mask=exists, other=0.0)
        grad_scores += tl.where(here, grad * scale, 0.0)
        taken += here.to(tl.float32)
    if RENORMALIZE:
        weights = _softmax(tl.where(taken > 0, log_scores, -float("inf")))[0]
        grad_log = weights * (grad_scores - tl.sum(grad_scores * weights, 1, keep_dims=True))
    else:
        grad_log = grad_scores * scores
        if not SIGMOID:
            grad_log -= scores * tl.sum(grad_log, 1, keep_dims=True)

    per_token = tl.where(counted, tl.load(loss_scale).to(tl.float32), 0.0)
    fraction = tl.load(fractions + tl.program_id(1) * E + experts, mask=experts < E, other=0.0)
    grad_probabilities = fraction * per_token * balance_weight * E
    mean = tl.sum(grad_probabilities * probabilities, 1, keep_dims=True)
    result = grad_log + probabilities * (grad_probabilities - mean)
    if SIGMOID:
        result *= 1 - scores
    result += 2 * lse * per_token * z_weight * tl.exp(tile - lse)
    tl.store(grad_logits + tokens * E + experts, result, mask=exists & (experts < E))


class Routed(NamedTuple):
    """The result of `route`."""

    weights: Tensor  # [B, S, K]. Their backward pass adds the auxiliary losses' gradients.
    choices: Tensor  # [B, S, K]
    counts: Tensor  # [E], int64
    sums: Tensor  # [4]: load-balancing loss, z-loss, entropy, and dropped tokens (always 0)


def _launch_shape(logits: Tensor, moe: MoEConfig) -> tuple[tuple[int, int], dict[str, Any]]:
    batch, length, num_experts = logits.shape
    block_t, block_e = row_tile(num_experts, _TILE_ELEMENTS)
    options = {
        "length": length,
        "scale": float(moe.router.scale),
        "E": num_experts,
        "K": moe.top_k,
        "SIGMOID": moe.router.score == "sigmoid",
        "RENORMALIZE": moe.renormalizes,
        "BLOCK_T": block_t,
        "BLOCK_E": block_e,
        "BLOCK_K": triton.next_power_of_2(moe.top_k),
        "num_warps": 8,
    }
    return (triton.cdiv(length, block_t), batch), options | FUSE


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        token_mask: Tensor,
        bias: Tensor | None,
        forced: Tensor | None,
        loss_scale: Tensor,
        moe: MoEConfig,
        pool: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, ...]:
        (batch, length, experts), (grid, options) = logits.shape, _launch_shape(logits, moe)
        weights = logits.new_empty(batch, length, moe.top_k)
        choices = torch.empty_like(weights, dtype=torch.int64)
        partials = logits.new_empty(batch, grid[0], 2 * experts + 2)
        groups = moe.router.num_groups, moe.router.top_groups, moe.router.group_score == "top2"
        _route_kernel[grid](
            logits, token_mask, bias, forced, choices, weights, partials, *groups, **options
        )
        by_sequence = sum_partials(partials, torch.float32)
        pooled = pool(by_sequence[:, :experts]).expand(batch, -1)
        fractions, counts = logits.new_empty(batch, experts), choices.new_empty(experts)
        sums = logits.new_empty(4)
        _losses_kernel[(1,)](
            *(by_sequence, pooled, fractions, counts, sums),
            *(batch, pooled.stride(0), experts, options["BLOCK_E"]),
            **FUSE,
        )
        ctx.moe = moe
        ctx.save_for_backward(logits, token_mask, choices, fractions, loss_scale)
        ctx.mark_non_differentiable(choices, counts, sums)
        ctx.set_materialize_grads(False)
        return weights, choices, counts, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        (logits, *saved), moe = ctx.saved_tensors, ctx.moe
        grad_logits, (grid, options) = torch.empty_like(logits), _launch_shape(logits, moe)
        loss_weights = float(moe.balance_weight), float(moe.z_loss_weight)
        _route_backward_kernel[grid](
            logits, *saved, grad.contiguous(), grad_logits, *loss_weights, **options
        )
        return grad_logits, None, None, None, None, None, None


def route(
    logits: Tensor,
    token_mask: Tensor,
    bias: Tensor | None,
    forced: Tensor | None,
    loss_scale: Tensor | float,
    moe: MoEConfig,
    pool: Callable[[Tensor], Tensor],
) -> Routed:
    """Route tokens by their fp32 logits [B, S, E], or to the `forced` experts [B, S, K].

    `token_mask` [B, S] is false on padding. `pool` maps each sequence's tokens per expert to the
    counts that its load-balancing loss uses. `loss_scale` multiplies each token's auxiliary loss.
    """
    if not isinstance(loss_scale, Tensor):
        loss_scale = logits.new_full((), loss_scale)
    forced = None if forced is None else forced.contiguous()
    inputs = logits.contiguous(), token_mask.contiguous(), bias, forced, loss_scale
    return Routed(*_Route.apply(*inputs, moe, pool))
