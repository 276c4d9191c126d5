"""What activation checkpointing saves, and what it recomputes."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from meshmoe.models.decoder import Decoder
from meshmoe.models.moe.backends import fused
from meshmoe.models.moe.layer import Experts
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.expert.allgather import AllGather
from meshmoe.trainer.parallel.expert.alltoall import AllToAll
from tests.helpers import CPU, NO_TRIAL, column, small_job, small_run
from tests.models.test_kernels import Operations
from tests.trainer.parallel.helpers import EP, REENTRANT, RICH_LAYER, train_and_report
from tests.trainer.parallel.recompute.helpers import ACTIVATION
from tests.trainer.parallel.trace import only, trace_step


@pytest.mark.slow
def test_full_keeps_under_a_quarter_on_16_layers(kept):
    none, full = (kept(f"model.num_layers=16 recompute_plan={p}")[0] for p in ("none", "full"))
    assert 16 * ACTIVATION <= full <= none / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "rerun", "inputs"),
    [("uniform 1", "01234", 5), ("uniform 2", "01234", 3), ("block 2", "01", None)],
)
def test_which_layers_are_recomputed_and_what_they_keep(ranks, kept, settings, rerun, inputs):
    method, count = settings.split()
    plan = f"recompute_plan=full recompute_plan.method={method} recompute_plan.num_layers={count}"
    events = ranks(1, trace_step, small_job(plan, "model.num_layers=5"))[0]
    assert {name.split(".")[1] for name in only(events, "rerun")} == set(rerun)
    if inputs:
        # So wide that the routing's indices, which stay too, are a small part of one input.
        assert (
            kept(plan, "model.num_layers=5 model.hidden_size=256")[0] // (8 * ACTIVATION) == inputs
        )


def operations(job):
    run = build(job, CPU)
    with Operations() as seen:
        run.stepper.backward(run.batches(1))
    return Counter(seen.names)


@pytest.mark.slow
def test_selective_saves_less_and_repeats_no_matmul_or_collective(ranks, kept):
    layer = "model.moe.num_shared_experts=1 recompute_plan="
    # In each layer: two norms' results, the queries and keys, and the shared experts' activation.
    saved = kept(layer + "none")[0] - kept(layer + "selective")[0]
    assert saved / ACTIVATION == pytest.approx(2 * (2 + 1.5 + 0.5), abs=0.02)
    none, selective, full = (
        ranks(2, operations, small_job("parallel=ep2_fsdp", layer + plan))[0]
        for plan in ("none", "selective", "full")
    )
    for name in ("mm", "alltoall_base_", "_scaled_dot_product_flash_attention_for_cpu"):
        assert 0 < none[name] == selective[name] < full[name], name
    assert selective["rsqrt_"] > none["rsqrt_"]


def down_projections_and_count_exchanges(job):
    run, calls = build(job, CPU), Counter()

    def counting(name, function):
        return lambda *args: calls.update([name]) or function(*args)

    def backend(tokens, routing, matrices):
        with FlopCounterMode(display=False) as counter:
            out = fused(tokens, routing, matrices)
        projections = counter.get_total_flops() / (2 * matrices.w_out[0].numel())
        calls["down"] += round(projections / routing.count_pairs()) - 2  # minus gate and up
        return out

    for module in run.stepper.model.stages[0].module.modules():
        if isinstance(module, Experts):
            module.backend = backend
    with (
        mock.patch.object(AllToAll, "_read", counting("counts", AllToAll._read)),
        mock.patch.object(AllGather, "_read", counting("counts", AllGather._read)),
    ):
        run.stepper.backward(run.batches(1)[:1])
    return calls["down"], calls["counts"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "down_projections"),
    [
        ("ep_plan=alltoall", 2),
        ("ep_plan=allgather recompute_plan.use_reentrant=true", 2),
        ("ep_plan=mc2 model.moe.num_shared_experts=1", 4),  # two chunks
        ("recompute_plan.num_layers=2", 3),  # the group's second layer needs the first's output
    ],
)
def test_full_repeats_neither_the_down_projection_nor_the_counts(ranks, settings, down_projections):
    job = small_job("parallel=ep2_fsdp recompute_plan=full", settings)
    assert ranks(2, down_projections_and_count_exchanges, job) == [(down_projections, 2)] * 2


class Hooked(Decoder):
    """The backward pass of tanh reads the output that recompute would otherwise leave unwritten."""

    def __init__(self, config, span=None, *, where):
        super().__init__(config, span)
        for block in self.layers.values():
            block.get_submodule(where).register_forward_hook(lambda _, args, out: out.tanh())


@pytest.mark.slow
@pytest.mark.parametrize(("where", "layers"), [("moe", 1), ("moe.experts", 1), ("''", 2)])
def test_a_users_hook_on_the_experts_output_sees_it_in_recompute_too(where, layers):
    model = f"model._target_={__name__}.Hooked +model.where={where} train.steps=1"
    plan = f"recompute_plan=full recompute_plan.num_layers={layers}"
    assert column(small_run(model, plan), "grad_norm") == column(small_run(model), "grad_norm")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_plan_changes_a_bf16_run(device):
    run = f"device={device} precision=bf16 train.steps=2 model.moe.num_shared_experts=1"
    run += f" parallel.world_size=1 {NO_TRIAL}"
    expected = column(small_run(run), "grad_norm")
    for plan in ("selective", "offload", "full recompute_plan.num_layers=2"):
        norms = column(small_run(run, f"recompute_plan={plan}"), "grad_norm")
        # A GPU's attention adds up its gradients in no fixed order.
        assert norms == pytest.approx(
            expected, rel=0 if device == "cpu" else torch.finfo(torch.bfloat16).eps
        )


def builds_a_graph(job):
    run, seen = build(job, CPU), []
    attention = run.stepper.model.stages[0].module.layers["0"].attention
    attention.register_forward_pre_hook(lambda *_: seen.append(torch.is_grad_enabled()))
    run.stepper.backward(run.batches(1))
    return seen


def test_only_reentrant_recompute_first_runs_without_a_graph(ranks):
    for reentrant in (False, True):
        job = small_job(f"recompute_plan=full recompute_plan.use_reentrant={reentrant}")
        assert ranks(1, builds_a_graph, job) == [[not reentrant, True]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["", REENTRANT])
def test_recompute_routes_as_the_forward_did_and_counts_once(ranks, kind):
    """With router weights this small, the scores are nearly tied and the jitter decides."""
    layer = f"{EP}=2 {RICH_LAYER} model.init_std=1e-3"
    plain = ranks(2, train_and_report, small_job(layer))
    again = ranks(2, train_and_report, small_job(layer, "recompute_plan=full", kind))
    assert again == plain
    assert [sum(counts) for counts in again[0][0][-1][3]] == [24 * 16 * 3] * 2
