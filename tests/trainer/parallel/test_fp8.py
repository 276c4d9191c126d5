"""FP8 under each axis: against one process, and the bytes that the dispatchers send."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.layouts import FAMILIES
from meshmoe.models.kernels.fp8.matmul import Fp8Matmul
from meshmoe.models.moe.backends import Routing
from meshmoe.trainer import compat
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.summary import describe_run
from meshmoe.trainer.verify.low_precision import compare_in_low_precision
from tests.helpers import CPU, PAIRS, assert_within_bounds, small_job
from tests.trainer.parallel.helpers import DISPATCHERS, EP, ETP, PP, RICH_LAYER, RING, TP, ULYSSES

FP8 = "model.fc_type=fp8"
BLOCKS = f"{FP8} model.fp8.recipe=blockwise"
LATENT = "model.latent.kv_rank=8 model.num_query_groups=null model.qk_norm=none"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        f"{FP8} {TP}=2 {ETP}=2 {EP}=2 ep_plan=mc2 recompute_plan=full {RICH_LAYER}",
        f"{BLOCKS} {TP}=4 {EP}=2 ep_plan=allgather precision=bf16 recompute_plan=selective",
        f"{BLOCKS} {PP}=2 {RING}=2 {ETP}=2 parallel.pipeline_schedule=zero_bubble {LATENT}",
        f"{FP8} {ULYSSES}=2 {EP}=4 {FAMILIES['gpt_oss']} model.mtp.num_layers=1",
        f"{FP8} {TP}=2 objective=dpo {PAIRS} model.fp8.apply_modules=[*.experts]",
    ],
)
def test_a_layout_changes_only_rounding(ranks, settings):
    job = small_job("parallel.world_size=4", settings)
    report = ranks(4, compare_in_low_precision, job, CPU)[0]
    assert report.passed and report.precision == "fp8", "\n".join(report.lines())


def rounded_weights(job):
    """Return each weight as its forward GEMM and its dgrad read it, and where it lies."""
    model, found = build(job, CPU).stepper.model, {}
    for shard in model.shards:
        module, _, name = shard.name.rpartition(".")
        module = model.stages[0].module.get_submodule(module)
        matmul = getattr(module, "out_matmul" if name == "w_out" else "matmul", None)
        if isinstance(matmul, Fp8Matmul):
            # Columns far smaller than the others show a scale that stops at a shard's edge.
            random = torch.Generator().manual_seed(0)
            whole = torch.randn(shard.shape, generator=random)
            whole *= (
                torch.logspace(0, -12, shard.shape[-1])
                * torch.logspace(0, -12, shard.shape[-2])[:, None]
            )
            local = shard.slice_of(whole)
            matrix = local.flatten(1, 2) if local.ndim == 4 else local
            forward = matmul.cast.emulate(matrix, matmul.inputs, matmul.outputs)
            dgrad = matmul.cast.emulate(matrix.mT, matmul.outputs, matmul.inputs).mT
            found[shard.name] = (
                shard.offsets,
                torch.stack([forward, dgrad]).reshape(2, *local.shape).numpy(),
            )
    return found


@pytest.mark.parametrize("recipe", [FP8, BLOCKS])
def test_no_scale_follows_a_shards_edge(ranks, recipe):
    model = f"{recipe} model.head_dim=72 model.moe.ffn_hidden_size=200 model.moe.num_experts=2"
    (expected,) = ranks(1, rounded_weights, small_job(model))
    matrices = {name.split(".", 2)[2] for name in expected}  # no router, norm, embedding or head
    assert matrices == {
        "moe.experts.w_in",
        "moe.experts.w_out",
        *(f"attention.{one}_proj.weight" for one in "qkvo"),
    }
    for found in ranks(4, rounded_weights, small_job(model, f"{TP}=4 {ETP}=4")):
        for name, (offsets, values) in found.items():
            region = (
                slice(at, at + size) for at, size in zip(offsets, values.shape[1:], strict=True)
            )
            assert (values == expected[name][1][:, *region]).all(), name


def dispatched_bytes(job):
    """Return the bytes of one dispatch, with its routing."""
    experts = build(job, CPU).stepper.model.stages[0].module.layers["0"].moe.experts
    ids = torch.tensor([0, 7]).repeat(64, 1)
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
        mock.patch.object(compat, "all_gather", wraps=compat.all_gather) as all_gather,
    ):
        tokens = torch.randn(64, 256).bfloat16()
        sent = experts.dispatcher.dispatch(tokens, Routing(ids, torch.ones(64, 2), 128), 6)
        while getattr(sent, "later", None) and next(sent.later, None):  # mc2's other chunks
            pass
    dist.barrier()
    return sum(call.args[1].nbytes for call in all_to_all.mock_calls + all_gather.mock_calls)


@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_dispatch_sends_little_more_than_half_the_bytes(ranks, dispatcher):
    layout = f"parallel=ep2_fsdp ep_plan={dispatcher} model.hidden_size=256 precision=bf16"
    plain, *recipes = (
        ranks(2, dispatched_bytes, small_job(layout, one))[0] for one in ("", FP8, BLOCKS)
    )
    assert all(0.5 < size / plain <= 0.55 for size in recipes)


def gradients(job):
    run = build(job, CPU)
    run.stepper.backward(run.batches(1))
    return {
        shard.name: (shard.offsets[0], shard.grad.numpy()) for shard in run.stepper.model.shards
    }


def test_sending_in_fp8_adds_no_error_to_that_of_one_process(ranks):
    model = f"{FP8} model.num_layers=1"
    (expected,), (actual, _) = (
        ranks(1, gradients, small_job(model)),
        ranks(2, gradients, small_job(model, "parallel=ep2_fsdp")),
    )
    ours = {name: torch.from_numpy(grad) for name, (_, grad) in actual.items() if "experts" in name}
    assert_within_bounds(ours, {name: torch.from_numpy(expected[name][1][:6]) for name in ours})


def test_the_summary_says_that_it_is_emulated():
    assert "rowwise scales; EMULATED exactly in fp32" in describe_run(
        small_job(FP8), (1, 1), {}, []
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("lora=all", "cannot be combined with LoRA"),
        ("ep_plan=megablocks", "MegaBlocks has no FP8"),
        ("precision=fp16", "needs bf16 or fp32"),
        ("model.fp8.apply_modules=[head]", "model.fp8.apply_modules"),
        ("kernels.fp8=torch", "needs a GPU"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UserError, match=message):
        small_job(FP8, settings)
