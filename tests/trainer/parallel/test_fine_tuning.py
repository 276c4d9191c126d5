"""LoRA, NF4, DPO and distillation under every axis."""

import contextlib

import pytest

from benchmarks.layouts import FAMILIES, MODEL
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.verify import low_precision
from tests.helpers import CPU, PAIRS, small_job, small_run
from tests.trainer.parallel.helpers import (
    ACCUMULATE,
    EP,
    ETP,
    FSDP,
    HEAVY_LOSSES,
    PP,
    REENTRANT,
    RICH_LAYER,
    RING,
    TP,
    ULYSSES,
    assert_matches_reference,
    graphs_and_report,
)

# A high rate, so that from the second step on B is far from zero.
LORA = "lora=all lora.rank=3 optimizer.lr=0.01"
NF4 = f"{LORA} lora.base_dtype=nf4"
DPO = f"objective=dpo {PAIRS} optimizer.lr=0.003"
DISTILL = "objective=distill objective.teacher=TEACHER objective.temperature=2"
MTP = "model.mtp.num_layers=1"
TENSOR = f"{TP}=2 {ULYSSES}=2 {ETP}=2 {EP}=2 recompute_plan=selective"
PIPELINE = f"{PP}=2 parallel.pipeline_schedule=zero_bubble {EP}=2 train.micro_batch_size=1"
SMALL_BATCH = "train.global_batch_size=4 model.init_std=0.1"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A checkpoint of another family and width, with four layers."""
    folder = tmp_path_factory.mktemp("teacher")
    shape = "model.hidden_size=48 model.num_layers=4 model.moe.num_experts=6 model.init_std=0.2"
    with contextlib.chdir(folder):
        small_run(FAMILIES["gpt_oss"], shape, "model.logit_softcap=3 train.steps=1 run_dir=run")
    return str(folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{LORA} {TENSOR} {RICH_LAYER} {MTP}",
        f"{LORA} {PIPELINE} recompute_plan=full {REENTRANT} model.tie_embeddings=true",
        f"{LORA} {FAMILIES['qwen3_5']} {TP}=2 {ULYSSES}=2 {EP}=4 ep_plan=mc2",
        f"{LORA} {FAMILIES['gpt_oss']} {RING}=2 {ETP}=2 {EP}=2 ep_plan=allgather",
        f"{LORA} {FAMILIES['gemma4']} {TP}=4 parallel.sequence_parallel=false",
        f"{LORA} {FSDP}=2 fsdp_plan=sublayers ep_plan.backend=reference lora.base_dtype=bf16",
        f"lora=attention model.latent.kv_rank=8 model.latent.q_rank=8 {TP}=2 model.qk_norm=none "
        "model.num_query_groups=null recompute_plan=offload",
        f"{NF4} {TENSOR} model.moe.first_dense_layers=1",
        f"{NF4} {PIPELINE} {FAMILIES['nemotron_h']} recompute_plan=full",
        f"{NF4} lora=attention {EP}=2 ep_plan=mc2 fsdp_plan.cpu_offload=true",
        f"{DPO} {TENSOR} {RICH_LAYER}",
        f"{DPO} {PIPELINE} recompute_plan=full optimizer=muon model.tie_embeddings=true",
        f"{DPO} {NF4} {RING}=2 {EP}=4 {ACCUMULATE} train.micro_batch_size=1",
        f"{DPO} {LORA} {PP}=2 {TP}=2 parallel.pipeline_schedule=zbv model.num_layers=4",
        f"{DPO} parallel=zero1 train.freeze=[embed]",
        f"{DISTILL} {TENSOR} {MTP}",
        f"{DISTILL} {PIPELINE} {LORA} model.tie_embeddings=true",
        f"{DISTILL} {NF4} {RING}=2 {EP}=4 ep_plan=allgather model.logit_softcap=1",
        f"{DISTILL} {PP}=2 {TP}=2 parallel.pipeline_schedule=dualpipev model.num_layers=4 "
        "train.micro_batch_size=1",
    ],
    ids=lambda _: "",
)
def test_any_layout_learns_what_one_process_learns(ranks, teacher, overrides):
    overrides = overrides.replace("TEACHER", teacher)
    assert_matches_reference(ranks, 4, f"{SMALL_BATCH} {HEAVY_LOSSES} {overrides}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [f"{NF4} precision=bf16", f"{DPO} {LORA} precision=bf16", f"{DISTILL} {LORA} precision=fp16"],
    ids=["nf4", "dpo", "distill"],
)
def test_low_precision_stays_within_its_bounds(ranks, teacher, overrides):
    job = small_job(SMALL_BATCH, overrides.replace("TEACHER", teacher), "parallel=tp2_ep2_fsdp")
    report = ranks(2, low_precision.compare_in_low_precision, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.slow
def test_dpos_bounds_allow_for_an_all_reduce_that_rounds_by_position(ranks):
    layout = f"precision=bf16 {TP}=3 parallel.sequence_parallel=false train.global_batch_size=2"
    sizes = "model.num_query_groups=1 train.seq_length=96 data.eval_fraction=0"
    job = small_job(f"objective=dpo {PAIRS}", MODEL, sizes, layout)
    report = ranks(3, low_precision.compare_in_low_precision, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.slow
def test_compiled_layers_learn_the_same(ranks):
    job = small_job(DPO, NF4, "train.compile=true parallel.world_size=1 eval.every=3")
    graphs, report = ranks(1, graphs_and_report, job)[0]
    assert graphs and report.passed, "\n".join(report.lines())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lora=all train.freeze=[head]", "train.freeze cannot be combined with LoRA"),
        ("lora=all optimizer=muon", "cannot train LoRA's adapters"),
        ("lora.apply_modules=[head]", "lora.apply_modules.*head"),
        ("objective=dpo", "needs preference pairs"),
        (PAIRS, "Add objective=dpo"),
        (f"{DPO} {MTP}", "cannot train model.mtp's layers"),
        (f"{DPO} data.too_long=truncate", "would cut the rejected answers off"),
        ("objective=distill", "needs objective.teacher"),
        (f"{DISTILL} model.vocab_size=300", "vocabulary of 256, and the student one of 300"),
        (f"{DISTILL} {PP}=2 parallel.virtual_pipeline_size=3 model.num_layers=6", "has 4 layers"),
    ],
    ids=lambda _: "",
)
def test_what_cannot_combine_is_refused_before_ranks_start(teacher, overrides, message):
    with pytest.raises(UserError, match=message):
        small_job(overrides.replace("TEACHER", teacher))
