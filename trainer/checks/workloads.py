"""Derives from a job the cases on which `auto` tries kernels: each operation at its local shape."""

import math
from collections import Counter
from dataclasses import replace

from meshmoe.models.config import ModelConfig
from meshmoe.models.config.attention import AttentionShape
from meshmoe.models.config.fp8 import FP8_BLOCK
from meshmoe.models.kernels.sizes import loss_chunk
from meshmoe.trainer.checks.candidates import BACKEND, FP8, OPTIMIZER, key_obstacle, updates_on_host
from meshmoe.trainer.checks.case import Case
from meshmoe.trainer.checks.cases.adapted_experts import AdaptedExpertsCase
from meshmoe.trainer.checks.cases.attention import AttentionCase, RingTileCase
from meshmoe.trainer.checks.cases.dense import LossCase
from meshmoe.trainer.checks.cases.experts import ExpertsCase, ExpertsStepCase
from meshmoe.trainer.checks.cases.fp8 import (
    Fp8ExpertsCase,
    Fp8GroupedCase,
    Fp8MatmulCase,
    Fp8MlpCase,
)
from meshmoe.trainer.checks.cases.linear_attention import LinearAttentionCase
from meshmoe.trainer.checks.cases.norms import NormCase, RopeCase
from meshmoe.trainer.checks.cases.optimizer import RoundedUpdateCase
from meshmoe.trainer.checks.cases.routing import PermuteCase, RouterCase
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.optim.kernels.update import Rule

# The cases of one operation, each with the weight of its time. With weight 0 it is only checked.
Workload = list[tuple[Case, int]]

_MAX_ATTENTION_SCORES = 1 << 30  # the reference holds several fp32 copies of the scores
_MAX_RECURRENT_LENGTH = 500  # the reference takes one token at a time, and keeps every state
_UPDATE_COLUMNS = 1024


def workloads(job: Job) -> dict[str, Workload]:
    """Return the workload of each operation whose kernel this run can choose, by config key."""
    config, found = job.config, dict[str, Workload]()
    if config.model.moe_layers:
        found[BACKEND] = _experts(job)
    if config.model.attention_layers:
        found["kernels.attention"] = _attention(job)
    if config.model.recurrent_shapes:
        found["kernels.linear_attention"] = _linear_attention(job)
    found["kernels.loss"] = _loss(job)
    if job.layout.expert > 1 and config.ep_plan.dispatcher in ("alltoall", "mc2", "hierarchical"):
        found["kernels.permute"] = _permute(job)
    if not config.train.compile:  # which fuses these by itself
        norm = NormCase(job.local_tokens, config.model.hidden_size)
        found["kernels.norm"] = [(norm, 1), (replace(norm, residual=True), 1)]
        found["kernels.rope"] = _rope(job)
        if config.model.moe_layers and config.model.moe.has_fused_routing:
            found["kernels.router"] = _router(job)
    if config.model.fc_type == "fp8":
        found[FP8] = _fp8(job)
    if job.trains and config.optimizer.rounds and not updates_on_host(config, job.device_type):
        found[OPTIMIZER] = _optimizer(job)
    return found


def _chunks(job: Job) -> int:
    """Return the number of chunks into which the dispatcher splits its tokens."""
    plan = job.config.ep_plan
    return plan.num_chunks if plan.dispatcher == "mc2" and job.layout.expert > 1 else 1


def _experts(job: Job) -> Workload:
    model, plan, layout, chunks = job.config.model, job.config.ep_plan, job.layout, _chunks(job)
    even = ExpertsCase(
        tokens=max(1, job.local_tokens * layout.expert * layout.expert_tensor // chunks),
        hidden=model.moe.latent_size or model.hidden_size,
        width=model.expert_width // layout.expert_tensor,
        local_experts=model.moe.num_experts // layout.expert,
        top_k=model.moe.top_k,
        ranks=layout.expert,
        routed_rows_only=plan.dispatcher != "allgather",
        gated=model.moe.gated,
        activation=model.moe.activation,
        bias=model.moe.expert_bias,
    )
    if model.fc_type == "fp8":
        kernel = job.config.kernels.fp8
        if kernel == "auto":
            kernel = (
                "emulated"
                if key_obstacle(FP8, "torch", job.device_type, job.precisions)
                else "torch"
            )
        fp8 = Fp8ExpertsCase(**vars(even), blockwise=model.fp8.recipe == "blockwise", fp8=kernel)
        # The bf16 case checks the wgrads, and serves `model.fp8.apply_modules` and older GPUs.
        step = ExpertsStepCase(**vars(replace(even, load="uneven")))
        return [(step, 0), (replace(fp8, load="uneven"), 0), (fp8, 1)]
    if lora := job.config.lora:
        # ReLU's case has inputs that are exact in fp32, which adapters would undo.
        even = replace(even, activation="relu2") if even.activation == "relu" else even
        adapted = AdaptedExpertsCase(**vars(even), rank=lora.rank, nf4=lora.base_dtype == "nf4")
        return [(adapted, 1), (replace(adapted, load="uneven"), 0), (even, 0)]
    return [(even, 1), (ExpertsStepCase(**vars(replace(even, load="uneven"))), 0)]


def _fp8(job: Job) -> Workload:
    model = job.config.model
    tokens, blockwise = job.local_tokens * job.layout.tensor, model.fp8.recipe == "blockwise"
    heads = max(1, model.num_attention_heads // job.layout.tensor) * model.head_size
    hidden, width = (-(-size // FP8_BLOCK) * FP8_BLOCK for size in (model.hidden_size, heads))
    projection = Fp8MatmulCase(tokens, model.hidden_size, heads, blockwise)
    workload: Workload = [(projection, 1), (Fp8MlpCase(tokens, hidden, width, blockwise), 0)]
    if model.moe_layers:
        uneven = replace(_experts(job)[-1][0], load="uneven")  # type: ignore[type-var]
        workload.append((Fp8GroupedCase(**vars(uneven)), 0))
    return workload


def _optimizer(job: Job) -> Workload:
    config, size = job.config.optimizer, job.config.model.hidden_size
    rules: dict[str, list[Rule]] = {
        "adamw": ["adamw"],
        "sgd": ["sgd"],
        "muon": ["adamw", "nesterov", "sgd"],
    }
    stored = config.state_dtype, config.master_dtype
    return [
        (RoundedUpdateCase(rule, size, _UPDATE_COLUMNS, *stored), 1) for rule in rules[config.kind]
    ]


def _permute(job: Job) -> Workload:
    model, ranks = job.config.model, job.layout.expert
    hidden = model.moe.latent_size or model.hidden_size
    sizes = hidden, model.moe.num_experts // ranks, ranks, model.moe.top_k
    even = PermuteCase(max(1, job.local_tokens // _chunks(job)), *sizes)
    return [(even, 1), (replace(even, uneven=True), 0)]


def _router(job: Job) -> Workload:
    model, batch = job.config.model, job.micro_batch_size
    given = model.moe.router
    router = replace(given, bias=given.has_bias, bias_update_rate=0.0, force_balance=False)
    router = replace(router, logit_bias=False, expert_scale=False)  # they lie outside the kernel
    sizes = model.hidden_size, model.moe.num_experts, model.moe.top_k
    return [(RouterCase(batch, max(1, job.local_tokens // batch), *sizes, router), 1)]


def _loss(job: Job) -> Workload:
    """Return one chunk of tokens, as the loss repeats the same launches for every chunk."""
    model, shards = job.config.model, job.layout.tensor
    assert model.vocab_size is not None
    tokens = min(job.local_tokens * shards, loss_chunk(on_cpu=False))
    local_vocabulary = math.ceil(model.vocab_size / shards)
    return [(LossCase(tokens, model.hidden_size, local_vocabulary, sharded=shards > 1), 1)]


def _local_heads(model: ModelConfig, shape: AttentionShape, shards: int) -> tuple[int, int]:
    """Return the query heads and the key-value heads of one shard."""
    heads = max(1, model.num_attention_heads // shards)
    groups = shape.kv_heads
    return heads, math.gcd(heads, groups // math.gcd(groups, shards))


def _rope(job: Job) -> Workload:
    model, layout = job.config.model, job.layout
    length = job.config.train.seq_length // (layout.ring * layout.ulysses)
    qk_norm = model.qk_norm == "head" and not model.latent.kv_rank
    workload: Workload = []
    for shape in dict.fromkeys(map(model.attention_shape, model.attention_layers or [0])):
        heads, kv_heads = _local_heads(model, shape, layout.tensor)
        sizes = job.micro_batch_size, length, heads, 1 if model.latent.kv_rank else kv_heads
        workload.append((RopeCase(*sizes, model.rotaries[shape.rotary].size, qk_norm), 1))
    return workload


def _linear_attention(job: Job) -> Workload:
    shards = job.layout.tensor * job.layout.ulysses
    length = min(job.config.train.seq_length, _MAX_RECURRENT_LENGTH)
    workload: Workload = []
    for mixer, shape in job.config.model.recurrent_shapes.items():
        key_heads = max(1, shape.key_heads // shards)
        heads = key_heads * shape.value_heads // shape.key_heads
        sizes = 1, length, key_heads, heads, shape.key_size, shape.value_size
        case = LinearAttentionCase(*sizes, mixer == "delta_net", job.separates_documents)
        workload.append((case, 1))
    return workload


def _attention(job: Job) -> Workload:
    """Return a case for each kind of attention layer, weighted by the number of such layers.

    The first case has the narrowest heads and the fewest masks, so any usable kernel can run it
    without falling back.
    """
    model, ring, length = job.config.model, job.layout.ring, job.config.train.seq_length
    kinds = Counter(
        (model.attention_shape(layer), window if window and window < length else None)
        for layer, window in ((layer, model.window(layer)) for layer in model.attention_layers)
    )
    ordered = sorted(kinds, key=lambda kind: (kind[0].head_size, bool(kind[1])))
    cases = [
        replace(_attention_case(job, shape), window=window, may_fall_back=number > 0)
        for number, (shape, window) in enumerate(ordered)
    ]
    workload: Workload = [(case, kinds[kind]) for case, kind in zip(cases, ordered, strict=True)]
    if ring > 1:  # each other rank's block makes one such tile
        tile = RingTileCase(**vars(replace(cases[0], window=None, sinks=False)))
        workload.append((tile, kinds[ordered[0][0], None] * (ring - 1)))
    return workload


def _attention_case(job: Job, shape: AttentionShape) -> AttentionCase:
    model, layout = job.config.model, job.layout
    heads = _local_heads(model, shape, layout.tensor * layout.ulysses)
    case = AttentionCase(
        job.micro_batch_size,
        job.config.train.seq_length // layout.ring,
        *heads,
        head_size=shape.head_size,
        value_size=model.latent.value_dim or shape.head_size,
        documents=job.separates_documents,
        sinks=model.attention_sinks,
        ring=layout.ring > 1,
    )
    while case.batch * case.heads * case.length**2 > _MAX_ATTENTION_SCORES:
        half = case.halved()
        if half is None:
            break
        case = half
    return case
