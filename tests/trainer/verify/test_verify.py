"""The `verify` command, and shrinking a job to fit."""

import re
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from meshmoe.trainer.cli import verify
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.verify.compare import compare, compare_run
from meshmoe.trainer.verify.shrink import shrink_to_fit
from tests.helpers import CPU, NO_TRIAL, SMALL, shell, small_job, with_fault

VERIFY = [sys.executable, "-m", "meshmoe", "verify"]
GPUS = torch.cuda.device_count()


def test_verify_passes_a_correct_layout_in_fp32_and_in_low_precision():
    result = shell(*VERIFY, *SMALL, "parallel=ep2_fsdp", "precision=bf16", "train.steps=1e4")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("PASSED") == 1
    assert result.stdout.count("worst parameter") == 2
    assert result.stdout.endswith("in fp32 and in bf16.\n")


def test_verify_fails_on_a_fault_that_only_low_precision_meets(capfd, monkeypatch):
    def wrong_in_bf16(x, weight):
        return F.linear(x.float(), weight.float()) * (1 if x.dtype == torch.float32 else 1.1)

    monkeypatch.setattr("meshmoe.models.moe.router.fp32_linear", wrong_in_bf16)
    short = *SMALL, "model.num_layers=1", "train.steps=1"
    assert verify.main(short) == 0
    assert capfd.readouterr().out.count("worst parameter") == 1
    assert verify.main([*short, "precision=bf16"]) == 1
    assert "FAILED: in bf16" in capfd.readouterr().out


@pytest.mark.slow
def test_verify_catches_a_wrong_expert_divisor():
    module, env = with_fault("expert divisor")
    layout = "parallel=ep2_fsdp", "parallel.world_size=4"
    result = shell(sys.executable, *module, "verify", *SMALL, *layout, env=env)
    assert result.returncode == 1
    assert re.search(r"worst parameter: layers\.\d\.moe\.experts\.w_\w+ \(gradient", result.stdout)


@pytest.mark.parametrize("setting", ["capacity_factor=1.5", "lbl_process_group=global_group"])
def test_verify_refuses_what_depends_on_the_layout(setting):
    with pytest.raises(UserError, match=f"model.moe.{setting}"):
        verify.main([*SMALL, f"model.moe.{setting}"])


def compare_with_a_stray_replica(job):
    run = build(job, CPU)
    if dist.get_rank() == 1:
        run.stepper.optimizer.rules[0].weight_decay = 1.0
    return compare_run(run)


def test_verify_catches_a_replica_that_drifts(ranks):
    report = ranks(
        2, compare_with_a_stray_replica, small_job("parallel=ddp parallel.world_size=2")
    )[0]
    assert not report.passed
    assert report.worst("weights").ratio > 1 > report.worst("gradient").ratio


def test_a_model_too_large_is_shrunk_and_keeps_its_layout(ranks):
    job = small_job(
        "parallel=ep2_fsdp model.hidden_size=8192 model.moe.ffn_hidden_size=16384 "
        "train.seq_length=2048 train.global_batch_size=512"
    )
    small, changes = shrink_to_fit(job, 200 * 2**20, ranks_per_device=2)
    assert f"model.hidden_size: 8192 -> {small.config.model.hidden_size}" in changes
    assert (small.layout, small.config.model.moe.num_experts) == (job.layout, 12)
    assert ranks(2, compare, replace(small, steps=1), CPU)[0].passed
    assert shrink_to_fit(small, 200 * 2**20, ranks_per_device=2) == (small, [])


@pytest.mark.gpu
def test_verify_on_every_visible_gpu():
    layout = "parallel=ep2_fsdp" if GPUS % 2 == 0 else "parallel=fsdp"
    result = shell(*VERIFY, "device=cuda", layout, *NO_TRIAL.split())
    assert result.returncode == 0, result.stdout + result.stderr
