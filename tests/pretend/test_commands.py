"""The commands that a user types, on pretended GPUs."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from meshmoe.trainer.checks.candidates import KERNELS
from tests.gpu_layouts import BOUNDS, TUNED
from tests.helpers import NO_TRIAL, SMALL, TRAIN, column, read_metrics, shell, words

MESHMOE = [sys.executable, "-m", "meshmoe"]
SHORT = "train.steps=2 train.log_every=1 schedule.warmup_steps=1 eval.every=0 train.seq_length=32"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))


def succeed(*command):
    done = shell(*command, timeout=850)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def train(folder, *overrides, program=TRAIN):
    printed = succeed(*program, *words(*overrides), f"run_dir={folder}")
    return printed, read_metrics(folder)


def assert_same_losses(actual, expected, precision):
    for key, bound in zip(("loss", "grad_norm"), BOUNDS[precision], strict=True):
        assert column(actual, key) == pytest.approx(column(expected, key), rel=bound)


def test_the_headline_gives_the_cpus_losses_through_the_tuned_kernels():
    printed, rows = train("gpus", "parallel=ep8_fsdp", SHORT, TUNED)
    assert "8 ranks on cuda, bf16" in printed and "alltoall, triton" in printed
    assert_same_losses(rows, train("cpu", SHORT, "device=cpu precision=fp32")[1], "bf16")


def test_auto_survives_a_crash_is_tried_once_and_a_run_resumes_here_and_on_a_cpu(monkeypatch):
    monkeypatch.setenv("FAULTS", "crashing triton")
    planted = sys.executable, "-m", "tests.trainer.checks.planted", "train"
    settings = *SMALL[2:], "train.steps=4 checkpoint.every=2 checkpoint.background=true"
    layout = "parallel=ep2_fsdp parallel.world_size=2"
    printed, rows = train("run", *settings, layout, program=planted)
    assert "tried now" in printed and printed.count("ruled out") == 1
    assert "triton is ruled out (crashed): killed by SIGSEGV" in printed
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    chosen = {f"kernels.{name}": kernel for name, kernel in config["kernels"].items()}
    unused = [chosen.pop(f"kernels.{name}") for name in ("linear_attention", "fp8", "optimizer")]
    assert unused == ["torch", "emulated", "torch"]  # the run uses none, so they are not shown
    for key, kernel in (chosen | {"ep_plan.backend": config["ep_plan"]["backend"]}).items():
        assert kernel in KERNELS[key] and f"{key}={kernel} " in printed

    shutil.rmtree("run/checkpoints/step-000004")
    shutil.copytree("run", "moved")
    printed, again = train("run", *settings, layout)
    assert "remembered" in printed and "resumes  after step 2" in printed
    assert column(again, "loss") == column(rows, "loss")
    assert_same_losses(train("moved", *settings, "device=cpu precision=fp32")[1], rows, "bf16")


@pytest.mark.parametrize(
    "kernels", [f"{TUNED} kernels.attention=flash", NO_TRIAL], ids=["tuned", "torch"]
)
def test_verify_runs_the_kernels_in_bf16(kernels):
    tiny = "train.global_batch_size=4 train.steps=1 model.num_layers=1 model.moe.num_experts=4"
    layout = "parallel=ep2_fsdp parallel.world_size=2 recompute_plan=full"
    printed = succeed(*MESHMOE, "verify", *words(*SMALL[2:], tiny, layout, kernels))
    assert "2 ranks on cuda" in printed and printed.endswith("in fp32 and in bf16.\n")


def test_the_doctor_checks_every_kernel_and_nccls_collectives():
    doctor = "-m", "tests.pretend.small", "doctor", "parallel.world_size=2"
    succeed(sys.executable, *doctor, "--json", "doctor.json")
    report = json.loads(Path("doctor.json").read_text())
    passed = {check["name"] for check in report["checks"] if check["passed"]}
    assert report["precision"] == "bf16" and {"collective/all_to_all", "ring/GQA"} < passed
    operations = {"ep_plan.backend": "experts", "kernels.optimizer": "rounded_update"}
    for key, kernels in KERNELS.items():
        operation = operations.get(key, key.removeprefix("kernels."))
        absent = {"megablocks", "flash3", "fla", "c"}
        if operation == "attention":  # on a GPU, its `torch` stands for one of the others
            absent.add("torch")
        checked = {name.split("/")[1] for name in passed if name.startswith(f"{operation}/")}
        assert checked == set(kernels) - absent, key
