"""Predictions against real ranks and against rehearsals. benchmarks/planner has the long forms."""

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker

from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.planner.cost.traffic import sent_bytes
from meshmoe.trainer.planner.probe.measure import take_steps
from meshmoe.trainer.planner.probe.tracer import Tracer
from meshmoe.trainer.planner.probe.validate import job_of, rehearsed
from tests.helpers import CPU, PAIRS
from tests.trainer.planner.helpers import DEEPSEEK, QWEN, plan, search

MODEL = (
    "device=cpu precision=fp32 eval.every=0 router=balanced model.vocab_size=512 "
    "model.hidden_size=64 model.moe.num_experts=8 model.moe.ffn_hidden_size=64 "
    "train.seq_length=64 train.global_batch_size=8"
)
OVERLAP = "ep_plan.overlap_microbatches=true"
LAYOUTS = [
    "ranks=2 micro=1 keep=true fsdp=1 expert=2 ep_plan=mc2 model.moe.num_shared_experts=1",
    "ranks=4 micro=4 tensor=2 ring=2 expert_tensor=2 recompute=full model.tie_embeddings=true",
    "ranks=4 micro=2 pipeline=2 ulysses=2 schedule=zero_bubble recompute=selective",
    "ranks=4 micro=1 pipeline=2 expert=2 ep_plan=allgather model.moe.first_dense_layers=1",
    "ranks=4 micro=1 pipeline=2 schedule=zbv keep=true model.num_layers=4 precision=bf16",
    "ranks=2 micro=4 ulysses=2 model.token_mixers=[delta_net,mamba] model.mtp.num_layers=1",
    "ranks=2 micro=2 pipeline=2 model.mtp.num_layers=2 model.attention_sinks=true "
    "model.moe.expert_bias=true model.single_sublayer=true model.token_mixers=[attention,none]",
    "ranks=2 micro=4 expert=2 model.moe.latent_size=32 model.moe.parallel_dense=true",
    f"ranks=4 micro=1 keep=true expert=4 ep_plan=hierarchical ep_plan.ranks_per_node=2 {OVERLAP}",
    f"ranks=4 micro=1 keep=true expert=2 pipeline=2 model.num_layers=4 {OVERLAP}",
    "ranks=2 micro=4 expert=2 lora=all lora.base_dtype=nf4 precision=bf16 model.hidden_size=512 "
    "model.moe.ffn_hidden_size=256",
    f"ranks=2 micro=2 tensor=2 lora=all recompute=full objective=dpo {PAIRS}",
    "ranks=2 micro=1 expert=2 precision=bf16 model.fc_type=fp8 optimizer.state_dtype=int8 "
    "optimizer.master_dtype=bf16 model.moe.ffn_hidden_size=256",
    "ranks=2 micro=1 keep=true precision=bf16 optimizer.reuse_fp32_param=true "
    "optimizer.state_dtype=bf16 model.moe.ffn_hidden_size=256 model.num_layers=4",
]


_KEYS = KEYS | {
    "data": "data",  # the preset
    "ranks": "parallel.world_size",
    "micro": "train.micro_batch_size",
    "keep": "parallel.keep_weights_gathered",
    "schedule": "parallel.pipeline_schedule",
    "recompute": "recompute_plan",
}
_UNLESS_GIVEN = "parallel=fsdp ep_plan=alltoall recompute=none keep=false"


def overrides(short):
    pairs = dict(word.split("=") for word in f"{_UNLESS_GIVEN} {short}".split())
    pinned = " ".join(f"{_KEYS.get(key, key)}={value}" for key, value in pairs.items())
    return f"{pinned} parallel.search=[]"


def test_the_tracer_counts_what_torchs_tracker_does():
    def work():
        weight = torch.ones(256, 512, requires_grad=True)
        kept = [(torch.ones(128, 256) @ weight).relu() for _ in range(3)]
        kept[0].untyped_storage().resize_(0)
        torch.cat(kept[1:]).square().sum().backward()

    with Tracer().watching() as trace:
        work()
    with (tracker := MemTracker()):
        work()
    assert trace.peak == tracker.get_tracker_snapshot("peak")[CPU]["Total"]
    assert trace.held == 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_prediction_and_rehearsal_match_real_ranks(ranks, layout):
    (estimate,) = search(MODEL, overrides(layout)).ranked()
    job, traced = job_of(estimate), rehearsed(estimate)
    real = ranks(job.layout.world_size, take_steps, job, CPU, 0)[0]
    for memory in (estimate.memory.peak, traced["peak_memory_bytes"]):
        assert memory == pytest.approx(real.peak_memory_bytes, rel=0.1)
    for sent in (sum(sent_bytes(estimate.setting).values()), traced["sent_bytes"]):
        assert sent == pytest.approx(real.sent_bytes, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        f"{QWEN} model.num_layers=3 {overrides('ranks=64 micro=2 expert=8 keep=true')}",
        f"{DEEPSEEK} model.num_layers=4 train.global_batch_size=4096 "
        + overrides("ranks=1024 micro=1 pipeline=2 tensor=2 expert=64 recompute=full"),
        f"{QWEN} model.num_layers=1 precision=fp32 {overrides('ranks=16 micro=1 expert=4')}",
    ],
    ids=["qwen", "deepseek", "fp32"],
)
def test_prediction_matches_a_rehearsal_at_full_width(settings, capsys):
    (entry,) = plan(settings, "+rehearse=true")
    balanced = entry["peak_memory_bytes"] - entry["memory_parts"]["margin"]
    assert balanced == pytest.approx(entry["rehearsed"]["peak_memory_bytes"], rel=0.1)
    assert entry["sent_bytes"] == pytest.approx(entry["rehearsed"]["sent_bytes"], rel=0.02)
    assert "traced" in capsys.readouterr().out


@pytest.mark.slow
def test_a_trace_of_qlora_on_qwen3_30b_fits_24_gb(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (entry,) = plan("experiment=qwen3_30b_qlora train.global_batch_size=2 +rehearse=true")
    traced = entry["rehearsed"]["peak_memory_bytes"]
    assert traced < 24e9 and entry["peak_memory_bytes"] == pytest.approx(traced, rel=0.05)
