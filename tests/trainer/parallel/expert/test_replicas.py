"""Redundant experts: the plan, and real ranks whose tokens all pick the same expert."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.layouts import FAMILIES
from meshmoe.models.moe.backends import Matrices, Routing, fused
from meshmoe.trainer.parallel.expert.apply import build_dispatcher
from meshmoe.trainer.parallel.expert.replica_plan import (
    local_destinations,
    plan_replicas,
    rank_loads,
)
from meshmoe.trainer.planner.probe.tracer import Tracer
from meshmoe.trainer.run import auto_settings
from tests.helpers import small_job
from tests.trainer.parallel.expert.helpers import expert_meshes
from tests.trainer.parallel.helpers import EP, ETP, assert_matches_reference
from tests.trainer.parallel.test_fine_tuning import NF4


def skewed_counts(seed, ranks=8, experts=64):
    rng = np.random.default_rng(seed)
    popularity = rng.permutation(1 / np.arange(1, experts + 1) ** rng.uniform(0.5, 1.5))
    return rng.multinomial(4096, popularity / popularity.sum(), ranks).tolist()


def test_two_slots_balance_eight_ranks():
    ratios = []
    for seed in range(200):
        loads = np.sum(skewed_counts(seed), 0).tolist()
        replicas = plan_replicas(loads, 8, 2)
        assert max(Counter(one.rank for one in replicas).values(), default=0) <= 2
        if max(rank_loads(loads, 8)) >= 2.5 * 4096:
            ratios.append(max(rank_loads(loads, 8, replicas)) / 4096)
    assert len(ratios) > 50 and max(ratios) <= 1.03


def test_balanced_routing_gets_no_replica():
    assert plan_replicas([103, 100, 99, 98], 2, 2) == []


@pytest.mark.parametrize("seed", range(10))
def test_each_pair_goes_to_its_expert_or_a_replica_of_it(seed):
    counts = skewed_counts(seed, 4, 12)
    loads, received = np.sum(counts, 0).tolist(), Counter()
    replicas = plan_replicas(loads, 4, 2)
    held = [
        [*range(3 * n, 3 * n + 3), *(r.expert for r in replicas if r.rank == n)] for n in range(4)
    ]
    for rank in range(4):
        slots = np.repeat(*zip(*local_destinations(counts, replicas, rank, 2), strict=True))
        experts = [held[slot // 5][slot % 5] for slot in slots]
        assert experts == np.repeat(range(12), counts[rank]).tolist()
        received.update(slots // 5)
    assert [received[rank] for rank in range(4)] == rank_loads(loads, 4, replicas)


def peak_bytes(config, collapsed):
    ids = torch.zeros(512, 1, dtype=torch.int64) if collapsed else torch.arange(512)[:, None] % 8
    shapes = (512, 32), (512, 1), (2, 2, 16, 32), (2, 32, 16)
    tokens, weights, *matrices = (torch.randn(shape, requires_grad=True) for shape in shapes)
    dispatcher = build_dispatcher(config, expert_meshes())
    with Tracer().watching() as trace:
        out = dispatcher(
            tokens, Routing(ids, weights, 512), Matrices(*matrices, "silu"), fused, None
        )
        out.sum().backward()
    dist.barrier()
    return trace.peak


def test_memory_is_bounded_when_every_token_picks_one_expert(ranks):
    plain, replicated = (small_job(f"ep_plan.redundant_experts={n}").config for n in (0, 1))
    balanced = max(ranks(4, peak_bytes, plain, False))
    assert max(ranks(4, peak_bytes, plain, True)) > 3 * balanced
    assert max(ranks(4, peak_bytes, replicated, True)) < 1.5 * balanced


@torch.no_grad()
def plans_replicas(config, tokens):
    routing = Routing(torch.zeros(tokens, 1, dtype=torch.int64), torch.ones(tokens, 1), tokens)
    dispatcher = build_dispatcher(config, expert_meshes())
    return dispatcher._plan(routing.expert_ids, 2) is not None


def test_decoding_sends_no_expert(ranks):
    config = small_job("ep_plan.redundant_experts=1").config
    assert [ranks(2, plans_replicas, config, tokens)[0] for tokens in (8, 512)] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{EP}=4 ep_plan=hierarchical ep_plan.ranks_per_node=2 recompute_plan=full",
        f"{EP}=2 {ETP}=2 ep_plan=mc2 {FAMILIES['gpt_oss']} train.micro_batch_size=2",
        f"{EP}=2 ep_plan=allgather {NF4} recompute_plan=selective",
    ],
)
def test_it_learns_what_one_process_learns(ranks, overrides):
    skewed = "model.init_std=0.3 model.moe.num_experts=8 model.moe.balance_loss_weight=0"
    assert_matches_reference(ranks, 4, f"ep_plan.redundant_experts=2 {skewed} {overrides}")


def test_by_default_only_cpu_ranks_with_enough_work_get_replicas(monkeypatch):
    def slots(*overrides, cores=2):
        monkeypatch.setattr(auto_settings, "usable_cores", lambda: cores)
        return small_job("parallel=ep2_fsdp", *overrides).config.ep_plan.redundant_experts

    large = "model.hidden_size=512 model.moe.ffn_hidden_size=256 train.seq_length=256"
    assert (slots(large), slots(large, cores=1), slots()) == (2, 0, 0)
    job = small_job("parallel=ep2_fsdp", large)
    config = replace(job.config, ep_plan=replace(job.config.ep_plan, redundant_experts="auto"))
    on_gpus = auto_settings.resolve_redundant_experts(
        replace(job, config=config, device_type="cuda")
    )
    assert on_gpus.config.ep_plan.redundant_experts == 0
