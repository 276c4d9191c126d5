"""The profiler's traces and time breakdown, and MFU."""

import json
import re
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.profiler import record_function

from meshmoe.models.flops import flops_per_token
from meshmoe.trainer.metrics.mfu import peak_of
from meshmoe.trainer.metrics.profile import STEP, time_by_range
from tests.helpers import NO_TRIAL, small_job, small_run

NAMED = ["attention", "router", "dispatch", "experts", "combine", "optimizer"]


def events(trace):
    return json.loads(trace.read_text())["traceEvents"]


@pytest.mark.slow
def test_each_rank_writes_a_trace_and_the_breakdown_is_printed():
    small_run("run_dir=run parallel=ep2_fsdp train.steps=4 profile.step_start=2 profile.step_end=3")
    for rank in (0, 1):
        names = Counter(event["name"] for event in events(Path(f"run/profile/rank-{rank}.json")))
        assert names[STEP] == 2
        assert all(names[name] for name in NAMED)
    printed = dict(re.findall(r"^ +(\w+) +([\d.]+)%$", Path("run/train.log").read_text(), re.M))
    assert set(NAMED) <= set(printed)
    assert sum(map(float, printed.values())) == pytest.approx(100, abs=0.5)


def test_a_backward_pass_counts_for_the_range_of_its_forward():
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, grad: time.sleep(0.2) or grad)

    with torch.profiler.profile() as profile:
        with record_function(STEP):
            with record_function("attention"):
                x = torch.ones(1, requires_grad=True) * 2
            with record_function("router"):
                x = Slow.apply(x)
            with record_function("experts"):
                x = x * 2
            x.backward()
        with record_function("attention"):  # as in an evaluation, between steps
            time.sleep(0.2)
    assert time_by_range(profile.events(), on_device=False)["router"] > 0.8


def trace_contents(settings):
    small_run(f"train.steps=1 profile.step_start=1 train.global_batch_size=1 {settings}")
    (trace,) = Path().glob("*/profile/rank-0.json")
    found = events(trace)
    trace.unlink()
    tests = {
        "operators": lambda event: event.get("cat") == "cpu_op",
        "modules": lambda event: event["name"] == "module layers.0.attention",
        "stack": lambda event: event.get("cat") == "python_function",
        "memory": lambda event: event["name"] == "[memory]",
        "shapes": lambda event: "Input Dims" in event.get("args", {}),
        "kernels": lambda event: event.get("cat") == "kernel",
    }
    return {name for name, test in tests.items() if any(map(test, found))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", "operators"),
        ("profile.level=0 profile.with_memory=true", "memory"),
        ("profile.level=2 profile.record_shapes=true", "operators modules shapes"),
        ("profile.with_stack=true", "operators stack"),
    ],
)
def test_each_setting_changes_the_trace(settings, expected):
    assert trace_contents(settings) == set(expected.split())


@pytest.mark.gpu
def test_without_the_host_a_trace_has_only_kernels():
    assert trace_contents(
        f"device=cuda parallel.world_size=1 profile.with_cpu=false {NO_TRIAL}"
    ) == {"kernels"}


def test_mfu_is_logged_where_the_peak_is_known():
    assert "mfu" not in small_run("")[-1]
    row = small_run("train.peak_flops=1e9")[-1]
    flops = flops_per_token(small_job().config.model, 16)
    assert row["mfu"] == pytest.approx(row["tokens_per_second"] * flops / 1e9)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_peaks_by_name(name, tflops):
    assert peak_of(name, "bf16") == (None if tflops is None else tflops * 1e12)
