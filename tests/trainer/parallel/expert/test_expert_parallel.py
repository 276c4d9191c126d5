"""Expert parallelism in a full model, against one process."""

import pytest
import torch

from meshmoe.models.moe.router import Router
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.verify.compare import compare_run
from meshmoe.trainer.verify.reference import Reference
from tests.helpers import CPU, small_job
from tests.trainer.parallel.helpers import (
    DISPATCHERS,
    EP,
    HEAVY_LOSSES,
    RICH_LAYER,
    assert_matches_reference,
)
from tests.trainer.parallel.trace import before, only


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dispatcher", "size", "sharded", "recompute"),
    [  # every pair of values
        ("alltoall", 2, True, "none"),
        ("alltoall", 3, True, "full"),
        ("alltoall", 4, False, "full"),
        ("allgather", 2, True, "full"),
        ("allgather", 3, False, "none"),
        ("allgather", 4, False, "full"),
        ("mc2", 2, False, "full"),
        ("mc2", 3, False, "none"),
        ("mc2", 4, True, "none"),
    ],
)
def test_dispatcher_learns_what_one_process_learns(ranks, dispatcher, size, sharded, recompute):
    layout = f"parallel={'fsdp' if sharded else 'ddp'} {EP}={size} recompute_plan={recompute}"
    assert_matches_reference(
        ranks,
        2 * size if sharded else size,
        f"{layout} ep_plan={dispatcher} {RICH_LAYER} {HEAVY_LOSSES}",
    )


def compare_with_all_tokens_on_rank_0(job, device):
    def favour_first_experts(router, args):
        x, context = args
        context.forced_choices = {router.layer: torch.arange(2).expand(*x.shape[:2], 2)}

    run, arrivals = build(job, device), []

    def counted(tokens, routing, matrices):
        arrivals.append(routing.num_pairs)
        return backend(tokens, routing, matrices)

    backend = run.stepper.model.stages[0].module.layers["0"].moe.experts.backend
    run.stepper.model.stages[0].module.layers["0"].moe.experts.backend = counted
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: (
            favour_first_experts(module, args) if isinstance(module, Router) else None
        )
    )
    report = compare_run(run)
    hook.remove()
    assert all(arrivals) if run.stepper.model.meshes["expert"].rank == 0 else not any(arrivals)
    # The choices were forced, so they need not be those that the scores prefer.
    report.findings = [f for f in report.findings if f.quantity != "routing scores"]
    return report


@pytest.mark.slow
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@pytest.mark.parametrize("overrides", ["", "ep_plan.backend=reference", "recompute_plan=full"])
def test_a_rank_that_receives_no_tokens_stays_in_sync(ranks, overrides, dispatcher):
    assert_matches_reference(
        ranks, 4, f"{EP}=2 ep_plan={dispatcher} {overrides}", compare_with_all_tokens_on_rank_0
    )


def train_with_poisoned_memory(job):
    torch.use_deterministic_algorithms(True)  # every new tensor is then filled with NaN
    try:
        assert torch.empty(1).isnan()
        run = build(job, CPU)
        outcomes = [result.outcome for result in train(run)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert outcomes[0].totals.load.relative().max() > 1.2
    finite = all(shard.weight.isfinite().all() for shard in run.stepper.model.shards)
    return finite and not any(outcome.skipped for outcome in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@pytest.mark.parametrize("settings", ["", "precision=bf16 model.moe.capacity_factor=0.8"])
def test_unwritten_memory_is_never_read(ranks, settings, dispatcher):
    layout = f"parallel.world_size=6 {EP}=3 ep_plan={dispatcher}"
    job = small_job(layout, "model.moe.num_experts=9", settings)
    assert all(ranks(6, train_with_poisoned_memory, job))


def local_experts(job):
    shards = build(job, CPU).stepper.model.shards
    return next(shard for shard in shards if shard.name.endswith("w_in")).weight.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 6])
def test_experts_are_initialised_differently_and_as_in_one_process(ranks, size):
    job = small_job(f"{EP}={size}")
    experts = torch.cat([torch.from_numpy(part) for part in ranks(size, local_experts, job)])
    assert len(experts.flatten(1).unique(dim=0)) == 12
    assert torch.equal(experts, Reference(job.config, CPU).weights()["layers.0.moe.experts.w_in"])


def test_tokens_are_dispatched_only_in_the_chosen_layers(trace):
    assert not only(trace(), "alltoall_base")
    assert len(only(trace("parallel=ep2_fsdp"), "alltoall_base")) == 2 * 7
    one = trace("parallel=ep2_fsdp ep_plan.apply_modules=[layers.1.moe]")
    assert len(only(one, "alltoall_base")) == 7
    assert not only(before(one, "run", "layers.1"), "alltoall_base")
