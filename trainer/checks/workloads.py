"""Derives from a job the cases on which `auto` tries kernels: each operation at its local shape."""

import math
from collections import Counter
from dataclasses import replace

from meshmoe.models.config import ModelConfig
from meshmoe.models.kernels.sizes import loss_chunk
from meshmoe.trainer.checks.candidates import BACKEND
from meshmoe.trainer.checks.case import Case
from meshmoe.trainer.checks.cases.attention import AttentionCase, RingTileCase
from meshmoe.trainer.checks.cases.dense import LossCase
from meshmoe.trainer.checks.cases.experts import ExpertsCase, ExpertsStepCase
from meshmoe.trainer.checks.cases.norms import NormCase, RopeCase
from meshmoe.trainer.checks.cases.routing import PermuteCase, RouterCase
from meshmoe.trainer.config.job import Job

# The cases of one operation, each with the weight of its time. With weight 0 it is only checked.
Workload = list[tuple[Case, int]]

_MAX_ATTENTION_SCORES = 1 << 30  # the reference holds several fp32 copies of the scores


def workloads(job: Job) -> dict[str, Workload]:
    """Return the workload of each operation whose kernel this run can choose, by config key."""
    config, found = job.config, dict[str, Workload]()
    if config.model.moe_layers:
        found[BACKEND] = _experts(job)
    found["kernels.attention"] = _attention(job)
    found["kernels.loss"] = _loss(job)
    if job.layout.expert > 1 and config.ep_plan.dispatcher in ("alltoall", "mc2"):
        found["kernels.permute"] = _permute(job)
    if not config.train.compile:  # which fuses these by itself
        norm = NormCase(_local_tokens(job), config.model.hidden_size)
        found["kernels.norm"] = [(norm, 1), (replace(norm, residual=True), 1)]
        found["kernels.rope"] = _rope(job)
        if config.model.moe_layers and config.model.moe.has_fused_routing:
            found["kernels.router"] = _router(job)
    return found


def _local_tokens(job: Job) -> int:
    """Return how many of a micro-batch's tokens this rank routes in the MoE layer."""
    tokens = job.micro_batch_size * job.config.train.seq_length
    return max(1, tokens // job.layout.size("sequence"))


def _chunks(job: Job) -> int:
    """Return the number of chunks into which the dispatcher splits its tokens."""
    plan = job.config.ep_plan
    return plan.num_chunks if plan.dispatcher == "mc2" and job.layout.expert > 1 else 1


def _experts(job: Job) -> Workload:
    model, plan, layout, chunks = job.config.model, job.config.ep_plan, job.layout, _chunks(job)
    even = ExpertsCase(
        tokens=max(1, _local_tokens(job) * layout.expert * layout.expert_tensor // chunks),
        hidden=model.hidden_size,
        width=model.expert_width // layout.expert_tensor,
        local_experts=model.moe.num_experts // layout.expert,
        top_k=model.moe.top_k,
        ranks=layout.expert,
        routed_rows_only=plan.dispatcher != "allgather",
        gated=model.moe.gated,
        activation=model.moe.activation,
    )
    return [(even, 1), (ExpertsStepCase(**vars(replace(even, load="uneven"))), 0)]


def _permute(job: Job) -> Workload:
    model, ranks = job.config.model, job.layout.expert
    sizes = model.hidden_size, model.moe.num_experts // ranks, ranks, model.moe.top_k
    even = PermuteCase(max(1, _local_tokens(job) // _chunks(job)), *sizes)
    return [(even, 1), (replace(even, uneven=True), 0)]


def _router(job: Job) -> Workload:
    model, batch = job.config.model, job.micro_batch_size
    given = model.moe.router
    router = replace(given, bias=given.has_bias, bias_update_rate=0.0, force_balance=False)
    sizes = model.hidden_size, model.moe.num_experts, model.moe.top_k
    return [(RouterCase(batch, max(1, _local_tokens(job) // batch), *sizes, router), 1)]


def _loss(job: Job) -> Workload:
    """Return one chunk of tokens, as the loss repeats the same launches for every chunk."""
    model, shards = job.config.model, job.layout.tensor
    assert model.vocab_size is not None
    tokens = min(_local_tokens(job) * shards, loss_chunk(on_cpu=False))
    local_vocabulary = math.ceil(model.vocab_size / shards)
    return [(LossCase(tokens, model.hidden_size, local_vocabulary, sharded=shards > 1), 1)]


def _local_heads(model: ModelConfig, shards: int) -> tuple[int, int]:
    """Return the query heads and the key-value heads of one shard."""
    heads = max(1, model.num_attention_heads // shards)
    groups = model.num_attention_heads if model.latent.kv_rank else model.key_value_heads
    return heads, math.gcd(heads, groups // math.gcd(groups, shards))


def _rope(job: Job) -> Workload:
    model, layout = job.config.model, job.layout
    length = job.config.train.seq_length // (layout.ring * layout.ulysses)
    heads, kv_heads = _local_heads(model, layout.tensor)
    qk_norm = model.qk_norm == "head" and not model.latent.kv_rank
    sizes = job.micro_batch_size, length, heads, 1 if model.latent.kv_rank else kv_heads
    return [(RopeCase(*sizes, model.rotary_dim, qk_norm), 1)]


def _attention(job: Job) -> Workload:
    """Return a case for each sliding window, weighted by the number of layers that use it.

    The first case has the fewest masks, so any usable kernel can run it without falling back.
    """
    model, layout = job.config.model, job.layout
    length = job.config.train.seq_length // layout.ring
    heads, kv_heads = _local_heads(model, layout.tensor * layout.ulysses)
    sizes = job.micro_batch_size, length, heads, kv_heads, model.head_size, model.value_size
    case = AttentionCase(*sizes, documents=job.separates_documents, ring=layout.ring > 1)
    while case.batch * case.heads * case.length**2 > _MAX_ATTENTION_SCORES:
        half = case.halved()
        if half is None:
            break
        case = half
    given = (model.window(layer) for layer in range(model.num_layers))
    windows = Counter(
        window if window and window < job.config.train.seq_length else None for window in given
    )
    workload: Workload = [
        (replace(case, window=window, may_fall_back=number > 0), windows[window])
        for number, window in enumerate(sorted(windows, key=bool))
    ]
    if case.ring:  # each other rank's block makes one such tile
        workload.append((RingTileCase(**vars(case)), windows[None] * (layout.ring - 1)))
    return workload
