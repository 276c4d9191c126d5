"""Layouts that cover each axis, dispatcher and recompute plan on GPUs, real or pretended."""

import pytest
import torch

from benchmarks.layouts import FAMILIES, WIDER_DELTA_NET
from meshmoe.launch.rank import Rank
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.evaluate import evaluate
from meshmoe.trainer.engine.generate import generate_sharded
from meshmoe.trainer.engine.inference import complete
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.parallel.world import init_distributed
from tests.helpers import CPU, NO_TRIAL, small_job
from tests.trainer.config.key_cases import LONGROPE, RELEASED
from tests.trainer.parallel.context.helpers import (
    LATENT,
)
from tests.trainer.parallel.helpers import EP, ETP, PP, RICH_LAYER, RING, TP, ULYSSES
from tests.trainer.parallel.test_fine_tuning import DPO, LORA, NF4

TUNED = "ep_plan.backend=triton " + " ".join(
    f"kernels.{name}=triton" for name in ("norm", "rope", "router", "permute", "loss")
)
OVERLAP, REPLICAS = "ep_plan.overlap_microbatches=true", "ep_plan.redundant_experts=2"
TWO_NODES = "ep_plan=hierarchical ep_plan.ranks_per_node=2"
ZERO_CENTERED = "model.norm=zero_centered_rms"
TEACHER = f"objective=distill objective.teacher={RELEASED}/model"
FEW = (
    "train.steps=2 train.global_batch_size=8 model.moe.num_experts=8 model.init_std=0.1 "
    "eval.every=2 eval.batches=1"
)
# Relative, of a loss and of a gradient norm. In 16 bits a few tokens choose another expert.
BOUNDS = {"fp32": (2e-6, 1e-4), "bf16": (2e-3, 3e-2), "fp16": (2e-3, 3e-2)}
# In FP8, a value that bf16 has moved also rounds to another code now and then, by 6%.
BOUNDS["fp8"] = 8e-3, 6e-2


def learn(job, device=None):
    """Return the losses and the gradient norms, after all that a run does between its saves."""
    run = build(job, device or torch.device("cuda", torch.cuda.current_device()))
    outcomes, model = [result.outcome for result in train(run)], run.stepper.model
    held_out = evaluate(run.stepper, run.loader, run.corpus, 1)["eval_loss"]
    generate_sharded(model, [1, 2], count=1, window=16, vocabulary=256, seed=0, seconds=1)
    assert len(complete(model, [[1, 2]], lambda _, new: len(new) == 2)[0]) == 2
    return [*(one.totals.loss for one in outcomes), held_out], [one.grad_norm for one in outcomes]


def on_the_cpu(*overrides):
    with init_distributed(Rank(), "cpu", 60):
        return learn(small_job(*overrides, NO_TRIAL), CPU)


def assert_close(actual, expected, precision):
    for ours, theirs, bound in zip(actual, expected, BOUNDS[precision], strict=True):
        assert ours == pytest.approx(theirs, rel=bound)


def check(gpus, size, precision, layout, model="", learn=learn):
    settings = f"device=cuda precision={precision} parallel.world_size={size}"
    results = gpus(size, learn, small_job(FEW, model, settings, layout))
    assert_close(results[0], on_the_cpu(FEW, model), "fp8" if "fp8" in model else precision)


def schedule(name):
    return f"{PP}=2 parallel.pipeline_schedule={name} train.micro_batch_size=1"


CASES = {
    "torch-hsdp-allgather-offload": (
        "bf16",
        f"{NO_TRIAL} parallel=hsdp {EP}=2 ep_plan=allgather recompute_plan=offload {OVERLAP}",
        "optimizer=muon",
    ),
    "torch-tensor-ring-alltoall-selective": (
        "bf16",
        f"{NO_TRIAL} {TP}=2 {RING}=2 {EP}=4 recompute_plan=selective {TWO_NODES} {REPLICAS}",
        RICH_LAYER,
    ),
    "torch-pipeline-ulysses-mc2-full": (
        "bf16",
        f"{NO_TRIAL} {schedule('1f1b')} {ULYSSES}=2 {EP}=2 ep_plan=mc2 recompute_plan=full",
        f"{LATENT} model.tie_embeddings=true",
    ),
    "tuned-tensor-expert_tensor-mc2": (
        "fp32",
        f"{TUNED} {TP}=2 {ETP}=2 {EP}=2 ep_plan=mc2",
        f"{RICH_LAYER} model.num_layers=1",
    ),
    "tuned-ring-ulysses-allgather-full": (
        "fp32",
        f"{TUNED} {RING}=2 {ULYSSES}=2 {EP}=4 ep_plan=allgather recompute_plan=full",
        "model.sliding_window=5 model.num_layers=1 optimizer=sgd",
    ),
    "tuned-pipeline-alltoall-selective": (
        "bf16",
        f"{TUNED} {schedule('zero_bubble')} {EP}=2 recompute_plan=selective {OVERLAP}",
        "model.qk_norm=all_heads",
    ),
    "torch-ulysses-delta_net-mtp": (
        "bf16",
        f"{NO_TRIAL} {ULYSSES}=2 {EP}=2 recompute_plan=full",
        f"{FAMILIES['qwen3_5']} {WIDER_DELTA_NET} model.mtp.num_layers=1",
    ),
    "torch-tensor-gpt_oss": ("bf16", f"{NO_TRIAL} {TP}=2 {EP}=2", FAMILIES["gpt_oss"]),
    "torch-ring-phimoe": ("bf16", f"{NO_TRIAL} {RING}=2", f"{FAMILIES['phimoe']} {LONGROPE}=8"),
    "tuned-ring-gpt_oss": (
        "fp32",
        f"{TUNED} {RING}=2 {EP}=4 {TWO_NODES} {REPLICAS}",
        FAMILIES["gpt_oss"],
    ),
    "tuned-tensor-gemma4": ("fp32", f"{TUNED} {TP}=2", f"{FAMILIES['gemma4']} {ZERO_CENTERED}"),
    "torch-lora-dpo": (
        "bf16",
        f"{NO_TRIAL} {TP}=2 {EP}=2 recompute_plan=full {OVERLAP} {REPLICAS}",
        f"{LORA} {DPO}",
    ),
    "torch-nf4": ("bf16", f"{NO_TRIAL} {EP}=2 ep_plan=mc2", f"{NF4} {FAMILIES['gpt_oss']}"),
    "torch-distill": ("bf16", f"{NO_TRIAL} {EP}=2", TEACHER),
    "tuned-nf4": ("fp32", f"{TUNED} {ETP}=2 {EP}=2", f"{NF4} model.num_layers=1"),
    "torch-fp8-offload": (
        "bf16",
        f"{NO_TRIAL} kernels.fp8=torch {TP}=2 {EP}=2 ep_plan=mc2 optimizer.cpu_offload=0.7",
        "model.fc_type=fp8 model.num_layers=1 optimizer=muon optimizer.state_dtype=bf16",
    ),
    "tuned-fp8-int8": (
        "bf16",
        f"{TUNED} kernels.fp8=torch kernels.optimizer=triton {EP}=4 recompute_plan=full "
        f"{TWO_NODES} {REPLICAS}",
        "model.fc_type=fp8 model.fp8.recipe=blockwise model.num_layers=1 model.hidden_size=128 "
        "optimizer.state_dtype=int8 optimizer.master_dtype=bf16",
    ),
    "torch-reuse-offload": (
        "bf16",
        f"{NO_TRIAL} parallel=zero1 {EP}=4 optimizer.reuse_fp32_param=true optimizer.cpu_offload=1",
    ),
    "tuned-mamba": ("fp32", f"{TUNED} {EP}=2", FAMILIES["nemotron_h"]),
}
