"""The cases that stand for a run: each operation at the shape in which a rank meets it."""

import math
from collections import Counter
from dataclasses import replace

from trainer.checks.candidates import BACKEND
from trainer.checks.case import Case
from trainer.checks.cases.attention import AttentionCase
from trainer.checks.cases.experts import ExpertsCase
from trainer.config.job import Job

# Each case, with how often its time counts. 0: it is only checked.
Workload = list[tuple[Case, int]]

_MOST_SCORES = 1 << 30  # in the reference of attention, which holds them several times in fp32


def workloads(job: Job) -> dict[str, Workload]:
    """By config key, for the operations whose kernel this run can choose."""
    model = job.config.model
    found = {}
    if model.moe_layers:
        found[BACKEND] = _experts(job)
    found["kernels.attention"] = _attention(job)
    return found


def _owned_tokens(job: Job) -> int:
    """Of a micro-batch. In the MoE layer each token has one owner."""
    tokens = job.micro_batch_size * job.config.train.seq_length
    return max(1, tokens // job.layout.size("sequence"))


def _experts(job: Job) -> Workload:
    model, plan, layout = job.config.model, job.config.ep_plan, job.layout
    chunks = plan.num_chunks if plan.dispatcher == "mc2" and layout.expert > 1 else 1
    even = ExpertsCase(
        tokens=max(1, _owned_tokens(job) * layout.expert * layout.expert_tensor // chunks),
        hidden=model.hidden_size,
        width=model.expert_width // layout.expert_tensor,
        local_experts=model.moe.num_experts // layout.expert,
        top_k=model.moe.top_k,
        ranks=layout.expert,
        routed_rows_only=plan.dispatcher != "allgather",
        gated=model.moe.gated,
        activation=model.moe.activation,
    )
    return [(even, 1), (replace(even, load="uneven"), 0)]


def _attention(job: Job) -> Workload:
    """A case for each window. The first has the fewest masks, so any usable kernel can run it."""
    model, layout = job.config.model, job.layout
    length, sharers = job.config.train.seq_length // layout.ring, layout.tensor * layout.ulysses
    heads = max(1, model.num_attention_heads // sharers)
    groups = model.num_attention_heads if model.latent.kv_rank else model.key_value_heads
    kv_heads = math.gcd(heads, groups // math.gcd(groups, sharers))
    sizes = job.micro_batch_size, length, heads, kv_heads, model.head_size, model.value_size
    case = AttentionCase(*sizes, documents=job.separates_documents, ring=layout.ring > 1)
    while case.batch * case.heads * case.length**2 > _MOST_SCORES and (half := case.halved()):
        case = half
    windows = Counter(model.window(layer) for layer in range(model.num_layers))
    return [
        (replace(case, window=window, may_fall_back=number > 0), windows[window])
        for number, window in enumerate(sorted(windows, key=bool))
    ]
