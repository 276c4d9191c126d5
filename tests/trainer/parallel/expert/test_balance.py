"""Each scope of the load-balancing loss, against its formula computed in one process."""

from dataclasses import replace

import pytest
import torch

from meshmoe.models.moe.router import Router
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.engine.micro_batch import make_context
from meshmoe.trainer.verify.reference import Reference
from tests.helpers import CPU, assert_within_bounds, small_job

# 6 ranks, each with 2 micro-batches of 2 sequences.
LAYOUT = "parallel.world_size=6 parallel.expert_parallel_size=2 train.micro_batch_size=2"
LAYER = "model.init_std=0.2 model.moe.balance_loss_weight=10 model.moe.z_loss_weight=0"


def first_step(job):
    run = build(job, CPU)
    tally = run.stepper.backward(run.batches(1))
    routers = [shard for shard in run.stepper.model.shards if "router" in shard.name]
    gradients = {shard.name: shard.grad.numpy().copy() for shard in routers}
    return run.stepper.update(tally, 0.0).wait().totals.balance_loss, gradients


def by_formula(config, ranks_in_a_pool):
    model, logits = Reference(config, CPU).model, []
    for router in model.routers().values():
        router.register_forward_pre_hook(lambda r, args: logits.append(args[0] @ r.weight.T))
    (batch,) = Loader(256, 24, 24, 0, 1, CPU).training(open_corpus(config).train, 0, config.seed)
    loss = model(batch.tokens, make_context(batch), batch.labels) / batch.labels.numel()
    pools = [[row] for row in range(24)]
    if ranks_in_a_pool:
        rows = torch.arange(24).view(-1, ranks_in_a_pool, 2, 2)  # pool, rank, micro-batch, sequence
        pools = rows.transpose(1, 2).flatten(2).flatten(0, 1).tolist()
    terms = []
    for layer in logits:
        if config.model.moe.router.score == "softmax":
            probabilities = layer.softmax(-1)
        else:
            probabilities = layer.sigmoid() / layer.sigmoid().sum(-1, keepdim=True)
        for pool in pools:
            tokens = probabilities[pool].flatten(0, 1)
            fractions = tokens.topk(2).indices.flatten().bincount(minlength=12) / (2 * len(tokens))
            terms.append(12 * (fractions * tokens.mean(0)).sum())
    balance = torch.stack(terms).mean()
    (loss + 10 * len(logits) * balance).backward()
    return balance.item(), {n: w.grad for n, w in model.named_parameters() if "router" in n}


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "router=sigmoid recompute_plan=full"])
@pytest.mark.parametrize(
    ("scope", "ranks_in_a_pool"),
    [("sequence", 0), ("none", 1), ("expert_group", 2), (3, 3), ("global_group", 6)],
)
def test_scope_follows_its_formula(ranks, scope, ranks_in_a_pool, more):
    job = small_job(LAYOUT, LAYER, more, f"model.moe.lbl_process_group={scope}")
    results = ranks(6, first_step, job)
    loss, gradients = by_formula(job.config, ranks_in_a_pool)
    assert results[0][0] == pytest.approx(loss, abs=1e-5)
    unsharded = {
        n: torch.cat([torch.from_numpy(local[n]) for _, local in results]) for n in gradients
    }
    assert_within_bounds(unsharded, gradients)


def bias_after_one_step(job):
    run = build(job, CPU)
    counts = next(train(run)).outcome.totals.load.counts
    routers = [
        module for module in run.stepper.model.stages[0].module.modules() if type(module) is Router
    ]
    return counts.tolist(), [(router.bias.dtype, router.bias.tolist()) for router in routers]


@pytest.mark.slow
def test_counts_stay_exact_and_the_bias_fp32_under_bf16(ranks):
    casts = "precision=bf16 fsdp_plan.reduce_dtype=bf16 fsdp_plan.cast_forward_inputs=true"
    job = small_job("parallel=ep2_fsdp router=sigmoid_bias train.seq_length=511", casts)
    first, second = ranks(2, bias_after_one_step, replace(job, micro_batch_size=6))
    assert first == second
    for counts, (dtype, bias) in zip(*first, strict=True):
        assert (sum(counts), dtype) == (24 * 511 * 2, torch.float32)
        assert bias == (0.001 * (24 * 511 * 2 / 12 - torch.tensor(counts)).sign()).tolist()
