"""Every layout and plan against one process."""

import pytest
import torch
import torch.distributed as dist

from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.models.moe.router import Router
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.evaluate import evaluate
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.verify.compare import compare, compare_run
from meshmoe.trainer.verify.reference import Reference
from tests.helpers import CPU, assert_within_bounds, small_job

EP = "parallel.expert_parallel_size"
EFSDP = "parallel.expert_fully_shard_parallel_size"
FSDP = "parallel.fully_shard_parallel_size"
ONCE_A_STEP = "train.micro_batch_size=2"
ACCUMULATE = f"{ONCE_A_STEP} parallel.keep_weights_gathered=false"
REENTRANT = "recompute_plan.use_reentrant=true"
GROUPS = "recompute_plan=full recompute_plan.num_layers=2 model.num_layers=3"
HEAVY_LOSSES = "model.moe.balance_loss_weight=10 model.moe.z_loss_weight=1"
DISPATCHERS = ["alltoall", "allgather", "mc2"]
# Everything in the layer that has state, noise or a module of its own.
RICH_LAYER = (
    "router=sigmoid_bias model.moe.router.jitter=0.2 model.moe.router.num_groups=4 "
    "model.moe.router.top_groups=2 model.moe.top_k=3 model.moe.num_shared_experts=1 "
    "model.moe.shared_expert_gate=true"
)

LAYOUTS = [
    (1, "train.micro_batch_size=8"),
    (1, "fsdp_plan=sublayers train.micro_batch_size=8"),
    (2, "parallel=fsdp"),
    (2, f"parallel=ddp {ONCE_A_STEP}"),
    (3, f"parallel=zero1 {ONCE_A_STEP}"),
    (3, "parallel=fsdp optimizer=sgd optimizer.momentum=0.9 model.tie_embeddings=true"),
    (2, "model.moe.num_experts=0"),
    (3, "optimizer=muon model.moe.first_dense_layers=1"),  # 3 divides no matrix's rows
    (2, f"optimizer=muon {EP}=2 {ONCE_A_STEP} optimizer.momentum=0"),
    (6, f"optimizer=muon {EP}=2 {FSDP}=3 model.moe.num_experts=4"),
    (4, f"parallel=hsdp {ACCUMULATE}"),
    # An expert divisor that is wrong shows at one of: expert size 1, 2 and the whole world.
    (4, f"{EP}=1"),
    (4, f"{EP}=2 {ACCUMULATE} {HEAVY_LOSSES}"),
    (4, f"{EP}=4"),
    # Groups of one rank, and expert replicas.
    (4, f"{EP}=2 {EFSDP}=1"),
    (4, f"parallel=ddp {EP}=2 {ONCE_A_STEP}"),
    (3, f"{EP}=3 ep_plan.backend=reference"),
    (6, f"{EP}=3 {FSDP}=2"),
    (6, f"{EP}=2 {FSDP}=3 model.moe.num_experts=4"),  # more shards than a rank has experts
    (6, f"{EP}=6 model.moe.top_k=5 model.hidden_size=40 model.moe.ffn_hidden_size=10"),
    (8, "parallel=ep8_fsdp model.moe.num_experts=8"),
    (8, f"{EP}=2 {EFSDP}=2 {FSDP}=4"),
]

PLANS = [
    "fsdp_plan=sublayers fsdp_plan.hook_modules=[layers.{*}] fsdp_plan.pregather=true",
    "fsdp_plan.apply_modules=[*] fsdp_plan.num_to_forward_prefetch=3",
    "fsdp_plan.apply_modules=[] fsdp_plan.num_to_backward_prefetch=0",
    f"fsdp_plan.ignored_modules=[*.router,embed,layers.1] {ACCUMULATE}",
    f"fsdp_plan.reshard_after_forward=false fsdp_plan.cpu_offload=true {ACCUMULATE}",
    "ep_plan.apply_modules=[layers.0.moe]",
    "ep_plan.apply_efsdp_modules=[layers.1.moe.experts]",
    f"recompute_plan=full {HEAVY_LOSSES} {ACCUMULATE}",
    f"recompute_plan=full {REENTRANT} {HEAVY_LOSSES} {ACCUMULATE}",
    f"recompute_plan.apply_modules=[embed,head,*.router,*.experts] {REENTRANT} {HEAVY_LOSSES}",
    "recompute_plan.apply_modules=[head,*.moe] fsdp_plan=sublayers model.moe.top_k=1",
    "recompute_plan=full fsdp_plan=sublayers fsdp_plan.hook_modules=[*.moe]",
    f"recompute_plan=full {REENTRANT} fsdp_plan=sublayers fsdp_plan.hook_modules=[layers.{{*}}]",
    f"{RICH_LAYER} ep_plan=mc2 fsdp_plan.apply_modules=* recompute_plan.apply_modules=*.experts",
    f"{RICH_LAYER} ep_plan=mc2 recompute_plan.apply_modules=[*.experts] {REENTRANT} {ACCUMULATE}",
    f"{RICH_LAYER} fsdp_plan.ignored_modules=[*.router,*.shared] fsdp_plan.cpu_offload=true",
    "model.moe.first_dense_layers=1 model.moe.gated=false model.moe.activation=gelu",
    f"router=balanced {ACCUMULATE}",
    f"recompute_plan=full {REENTRANT} parallel.keep_weights_gathered=true {ONCE_A_STEP}",
    f"{GROUPS} {HEAVY_LOSSES} {ACCUMULATE}",
    f"{GROUPS} {REENTRANT} {RICH_LAYER} fsdp_plan=sublayers {ONCE_A_STEP}",
    "recompute_plan=full recompute_plan.method=block",
    f"recompute_plan=selective {RICH_LAYER} ep_plan=mc2 {ACCUMULATE}",
    "recompute_plan=selective model.moe.first_dense_layers=1 fsdp_plan.apply_modules=[*]",
    f"recompute_plan=offload {ACCUMULATE}",
    f"recompute_plan=offload recompute_plan.apply_modules=[*] {RICH_LAYER}",
    f"optimizer=muon {RICH_LAYER} fsdp_plan.ignored_modules=[layers.1] fsdp_plan.cpu_offload=true",
]


def check(ranks, size, overrides, function=compare):
    job = small_job(f"parallel.world_size={size}", overrides)
    report = ranks(size, function, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())
    assert max(finding.step for finding in report.findings) == 3


@pytest.mark.parametrize(("size", "overrides"), LAYOUTS)
def test_layout_learns_what_one_process_learns(ranks, size, overrides):
    check(ranks, size, overrides)


@pytest.mark.parametrize("overrides", PLANS)
def test_plan_changes_nothing_that_is_learnt(ranks, overrides):
    check(ranks, 4, f"{EP}=2 {overrides}")


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@pytest.mark.parametrize(
    ("size", "sharded", "recompute"),
    [
        (2, False, "full"),
        (2, True, "none"),
        (3, False, "none"),
        (3, True, "full"),
        (4, False, "full"),
        (4, True, "none"),
    ],
)
def test_dispatcher_learns_what_one_process_learns(ranks, dispatcher, size, sharded, recompute):
    layout = f"parallel={'fsdp' if sharded else 'ddp'} {EP}={size} recompute_plan={recompute}"
    check(ranks, size * (1 + sharded), f"{layout} ep_plan={dispatcher} {RICH_LAYER} {HEAVY_LOSSES}")


class RaggedLoader(Loader):
    """Sequences with 0, 3 and 100 labelled tokens, and padding after some of them."""

    def training(self, *args):
        batches = []
        for batch in super().training(*args):
            labelled = torch.tensor([0, 3, 100, 0, 0, 0])[batch.samples % 6, None]
            positions = torch.arange(batch.tokens.shape[1])
            labels = batch.labels.where(positions < labelled, IGNORED_LABEL)
            batches.append(batch._replace(labels=labels, real=positions < labelled * 2))
        return batches


def compare_ragged(job, device):
    run = build(job, device)
    run.loader = RaggedLoader(**vars(run.loader))
    return compare_run(run)


@pytest.mark.parametrize(("size", "micro"), [(1, 1), (2, 3), (3, 1)])
def test_loss_is_no_mean_of_means(ranks, size, micro):
    batch = f"train.seq_length=100 train.global_batch_size=6 train.micro_batch_size={micro}"
    check(ranks, size, f"{EP}={size} {batch} {HEAVY_LOSSES}", compare_ragged)


def test_reference_itself_does_not_depend_on_the_split():
    job = small_job("train.seq_length=100 train.global_batch_size=6", HEAVY_LOSSES)
    samples, gradients = open_corpus(job.config).train, []
    for micro in (1, 6):
        reference = Reference(job.config, CPU)
        reference.backward(RaggedLoader(256, 6, micro, 0, 1, CPU).training(samples, 0, 0))
        gradients.append(reference.gradients())
    assert_within_bounds(*gradients)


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
    report.findings = [f for f in report.findings if f.what != "routing scores"]  # none are its own
    return report


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@pytest.mark.parametrize("overrides", ["", "ep_plan.backend=reference", "recompute_plan=full"])
def test_a_rank_with_no_tokens_keeps_step(ranks, overrides, dispatcher):
    check(ranks, 4, f"{EP}=2 ep_plan={dispatcher} {overrides}", compare_with_all_tokens_on_rank_0)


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


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
@pytest.mark.parametrize("settings", ["", "precision=bf16 model.moe.capacity_factor=0.8"])
def test_unwritten_memory_is_never_read(ranks, settings, dispatcher):
    layout = f"parallel.world_size=6 {EP}=3 ep_plan={dispatcher}"
    job = small_job(layout, "model.moe.num_experts=9", settings)
    assert all(ranks(6, train_with_poisoned_memory, job))


def clip_lopsided_gradients(job):
    run = build(job, CPU)
    tally = run.stepper.backward(run.batches(1))
    shards = run.stepper.model.shards
    before = [shard.weight.clone() for shard in shards]
    heavy = run.stepper.model.meshes["expert"].rank == 1
    for shard in shards:
        shard.grad.fill_(10 if heavy and "expert" in shard.spec.axes else 1)
    norm = run.stepper.update(tally, lr=1.0).wait().grad_norm
    moved = (before[-1] - shards[-1].weight).mean().item()
    return norm, moved, run.stepper.model.whole.count_parameters()[0]


@pytest.mark.parametrize(
    "overrides", ["", f"{EFSDP}=1 {FSDP}=2", "fsdp_plan.ignored_modules=[head]"]
)
def test_all_ranks_clip_by_one_norm(ranks, overrides):
    job = small_job(f"parallel.world_size=4 {EP}=2 optimizer=sgd", overrides)
    experts = 2 * 12 * 3 * 16 * 32
    for norm, moved, parameters in ranks(4, clip_lopsided_gradients, job):
        assert norm**2 == pytest.approx(parameters - experts / 2 + 100 * experts / 2, rel=1e-6)
        assert moved == pytest.approx(1 / norm, rel=1e-4)


def own_experts(job):
    shards = build(job, CPU).stepper.model.shards
    return next(shard for shard in shards if shard.name.endswith("w_in")).weight.numpy()


@pytest.mark.parametrize("size", [2, 3, 6])
def test_experts_start_apart_and_as_in_one_process(ranks, size):
    job = small_job(f"{EP}={size}")
    experts = torch.cat([torch.from_numpy(part) for part in ranks(size, own_experts, job)])
    assert len(experts.flatten(1).unique(dim=0)) == 12
    assert torch.equal(experts, Reference(job.config, CPU).weights()["layers.0.moe.experts.w_in"])


def train_and_report(job, evaluating=False):
    run, seen, losses = build(job, CPU), [], {}
    model = run.stepper.model
    for result in train(run):
        totals = result.outcome.totals
        seen.append((totals.loss, totals.balance_loss, totals.z_loss, totals.load.counts.tolist()))
        if evaluating:
            losses = evaluate(model, run.loader, run.corpus, job.config.eval.batches)
    state = [*(shard.weight for shard in model.shards), *model.stages[0].module.buffers()]
    return seen, [tensor.tolist() for tensor in state], losses


@pytest.mark.parametrize("kind", ["", REENTRANT])
def test_recompute_routes_as_the_forward_did_and_counts_once(ranks, kind):
    """With so small a router, scores are nearly tied and the jitter decides."""
    layer = f"{EP}=2 {RICH_LAYER} model.init_std=1e-3"
    plain = ranks(2, train_and_report, small_job(layer))
    again = ranks(2, train_and_report, small_job(layer, "recompute_plan=full", kind))
    assert again == plain
    assert [sum(counts) for counts in again[0][0][-1][3]] == [24 * 16 * 3] * 2


@pytest.mark.parametrize(
    "plan", ["", "parallel.keep_weights_gathered=true fsdp_plan.pregather=true"]
)
def test_evaluation_leaves_training_alone(ranks, plan):
    job = small_job(f"{EP}=2 eval.every=1 {ACCUMULATE} eval.batches=1", RICH_LAYER, plan)
    without, evaluated = (ranks(2, train_and_report, job, flag) for flag in (False, True))
    assert [result[:2] for result in evaluated] == [result[:2] for result in without]
    assert evaluated[0][2]["eval_loss"] < evaluated[0][0][0][0]


def test_evaluation_is_the_same_in_any_layout(ranks):
    """The last batch is mostly padding, and some ranks have only that."""
    held_out = "eval.every=1 eval.batches=null data.eval_fraction=0.00011 optimizer.lr=0"
    alone = ranks(1, train_and_report, small_job(held_out), True)[0][2]
    spread = ranks(4, train_and_report, small_job(held_out, f"{EP}=4"), True)[0][2]
    assert spread["eval_loss"] == pytest.approx(alone["eval_loss"], abs=1e-5)


def poison_one_rank_once(job):
    run, history = build(job, CPU), []
    stepper = run.stepper
    for step in (1, 2, 3):
        tally = stepper.backward(run.batches(step))
        if step == 2 and dist.get_rank() == 1:
            next(s for s in stepper.model.shards if "expert" in s.spec.axes).grad[0] = torch.nan
        skipped = stepper.update(tally, 1e-3).wait().skipped
        weights = sum(float(shard.weight.abs().sum()) for shard in stepper.model.shards)
        history.append(
            (skipped, weights, stepper.model.stages[0].module.routers()[0].bias.tolist())
        )
    return history


def test_one_ranks_nan_skips_the_update_on_all(ranks):
    for first, second, third in ranks(
        2, poison_one_rank_once, small_job(f"{EP}=2 router=sigmoid_bias")
    ):
        assert (first[0], second[0], third[0]) == (False, True, False)
        assert first[1] == second[1] != third[1]
        assert first[2] == second[2] != third[2]
