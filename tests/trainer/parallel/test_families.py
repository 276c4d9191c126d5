"""The layers of the newer families, and MTP, under every axis."""

import pytest

from benchmarks.layouts import FAMILIES
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.verify import low_precision
from tests.helpers import CPU, column, small_job, small_run
from tests.trainer.config.observers import TEXT
from tests.trainer.parallel.helpers import (
    EP,
    ETP,
    HEAVY_LOSSES,
    PP,
    REENTRANT,
    RING,
    TP,
    ULYSSES,
    assert_matches_reference,
    compare_ragged,
    graphs_and_report,
)
from tests.trainer.pretrained.helpers import meshmoe

MTP = "model.mtp.num_layers=2 model.mtp.loss_weight=1"
MODELS = {**FAMILIES, "mtp": MTP}
PACKED = f"{TEXT} data.mask_documents=true data.end_token=32"
LAYOUTS = {
    "tensor-ulysses": f"{TP}=2 {ULYSSES}=2 {ETP}=2 {EP}=2 recompute_plan=selective",
    "pipeline": f"{PP}=2 parallel.pipeline_schedule=zero_bubble {EP}=2 recompute_plan=full "
    "optimizer=muon train.micro_batch_size=6",
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", MODELS)
def test_a_family_learns_what_one_process_learns(ranks, model, layout):
    overrides = f"{MODELS[model]} {LAYOUTS[layout]} {HEAVY_LOSSES} model.init_std=0.1"
    assert_matches_reference(ranks, 4, overrides, compare_ragged)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("qwen3_5", f"{ULYSSES}=4 {MTP} {PACKED} train.seq_length=72 train.global_batch_size=2"),
        ("nemotron_h", f"{ULYSSES}=2 {TP}=2 parallel.sequence_parallel=false {PACKED}"),
        ("gpt_oss", f"{RING}=2 {ULYSSES}=2 {EP}=4 ep_plan=mc2 {PACKED} {MTP}"),
        ("gpt_oss", f"{EP}=4 model.moe.top_k=1 train.seq_length=3 train.global_batch_size=4"),
        ("gemma4", f"{RING}=2 {TP}=2 parallel.sequence_parallel=false recompute_plan=offload"),
        ("mtp", f"fsdp_plan.apply_modules=[*] recompute_plan=full {REENTRANT} eval.every=1"),
        ("mtp", f"{PP}=2 {TP}=2 parallel.layers_per_stage=[2,0] model.tie_embeddings=true"),
        ("mtp", f"{PP}=2 parallel.pipeline_schedule=zbv model.num_layers=4 fsdp_plan=sublayers"),
    ],
)
def test_packing_and_the_other_plans(ranks, model, overrides):
    assert_matches_reference(ranks, 4, f"{MODELS[model]} {overrides} model.init_std=0.1")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3_5", "gpt_oss", "gemma4", "nemotron_h"])
def test_bf16_stays_within_its_bounds(ranks, model):
    job = small_job(MODELS[model], MTP, f"precision=bf16 parallel.world_size=2 {ULYSSES}=2 {EP}=2")
    report = ranks(2, low_precision.compare_in_low_precision, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3_5", "gpt_oss", "gemma4"])
def test_compiled_layers_learn_the_same(ranks, model):
    job = small_job(MODELS[model], "train.compile=true parallel.world_size=1 eval.every=3")
    graphs, report = ranks(1, graphs_and_report, job)[0]
    assert graphs and report.passed, "\n".join(report.lines())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3_5", "gpt_oss", "gemma4", "nemotron_h"])
def test_a_run_resumes_in_another_layout_after_a_split_and_a_merge(model):
    settings = MODELS[model], MTP, "train.steps=4 train.global_batch_size=4"
    expected = small_run(*settings, "run_dir=one checkpoint.every=2")
    assert meshmoe("checkpoint split one/checkpoints/step-000002 parts --tp 2 --ep 2") == 0
    assert meshmoe("checkpoint merge parts merged") == 0
    rows = small_run(*settings, "checkpoint.resume_from=merged parallel=tp2_ep2_fsdp")
    for key in ("loss", "mtp_loss"):
        assert column(rows, key) == pytest.approx(column(expected, key)[2:], abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"model.token_mixers=[mamba] {RING}=2", "layers.0.attention is recurrent.*ulysses"),
        (
            f"model.token_mixers=[delta_net] model.delta_net.num_key_heads=2 {TP}=2 {ULYSSES}=2",
            "ulysses_parallel_size=2 does not divide model.delta_net.num_key_heads=2, over",
        ),
        (
            f"{FAMILIES['gemma4']} model.full_attention.num_query_groups=1 {TP}=2",
            "tensor_parallel_size=2 does not divide both",
        ),
        ("model.token_mixers=[attention,attention,mamba]", "ends before the first mamba"),
        ("model.mamba.state_size=8", "has no effect without mamba"),
        ("model.rope.fraction=0.4", "rotates 3 of a head's 8"),
    ],
)
def test_what_a_layer_cannot_take_is_refused_before_ranks_start(overrides, message):
    with pytest.raises(UserError, match=message):
        small_job(overrides)
