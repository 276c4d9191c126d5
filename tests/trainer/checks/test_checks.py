"""Correct kernels pass their checks in every precision, and wrong ones do not."""

import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import meshmoe
from meshmoe.launch.rank import Rank
from meshmoe.models.moe.backends import BACKENDS, fused
from meshmoe.trainer.checks.cases.experts import ExpertsCase
from meshmoe.trainer.checks.check import KernelCheck
from meshmoe.trainer.checks.worker import Worker
from meshmoe.trainer.doctor import suite
from tests.helpers import CPU
from tests.trainer.checks.tasks import hang, imported_files

EXPERTS = ExpertsCase(tokens=2048, hidden=32, width=16, local_experts=6, top_k=2, load="uneven")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_kernels_are_within_their_bounds_which_are_not_slack(precision):
    checks, _ = suite.kernel_checks("cpu", precision)
    unit = torch.finfo(
        {"fp32": torch.float32, "bf16": torch.bfloat16}.get(precision, torch.half)
    ).eps
    for name, check in checks.items():
        if check.kernel in ("compiled", "triton", "triton_no_tma"):  # tests/triton has those
            continue
        result = replace(check, timed=False)(CPU)
        if name.startswith("fp8_experts/reference/"):
            assert result.outcome == "skipped"
            continue
        assert result.passed and result.fraction_of_bound < 0.6, (name, result)
        limit = (150 if precision == "fp32" else 15) * unit
        if check.case.bf16_outputs:
            limit = 2 * torch.finfo(torch.bfloat16).eps
        elif name.endswith("fused casts"):  # two FP8 casts in a row, which a last bit can tip
            limit *= 2
        assert result.bound < limit, (name, result)


def one_token_lost(tokens, routing, matrices):
    """Corrupt a single row, which the norm of the full tensor would not show in bf16."""
    out = fused(tokens, routing, matrices)
    return torch.cat([out[:-1], out[-1:] - 0.5 * out[-1:].detach()])


def with_gradient(index, change):
    def backend(tokens, routing, matrices):
        inputs = [x.view_as(x) for x in (tokens, routing.weights, *matrices[:2])]
        inputs[index].register_hook(change)
        matrices = matrices._replace(w_in=inputs[2], w_out=inputs[3])
        return fused(inputs[0], routing._replace(weights=inputs[1]), matrices)

    return backend


def in_empty_experts(value):
    return lambda grad: grad.where(grad.flatten(1).any(1)[:, None, None], value)


def in_fp16(tokens, routing, matrices):
    return fused(tokens.half().float(), routing, matrices)


FAULTS = [
    ("bf16", one_token_lost, "a row of out is off"),
    ("bf16", with_gradient(0, lambda grad: grad * 1.05), "grad_tokens is off"),
    ("bf16", with_gradient(1, lambda grad: grad.flip(1)), "grad_weights is off"),
    ("bf16", with_gradient(3, in_empty_experts(torch.nan)), "grad_w_out is not finite"),
    ("fp32", with_gradient(3, in_empty_experts(0.01)), "grad_w_out is off"),
    ("fp32", with_gradient(2, lambda grad: grad * 1.0001), "grad_w_in is off"),
    ("fp32", in_fp16, "out is off"),
]


@pytest.mark.parametrize(("precision", "backend", "message"), FAULTS)
def test_a_planted_fault_is_found_and_named(precision, backend, message, monkeypatch):
    monkeypatch.setitem(BACKENDS, "planted", backend)
    result = KernelCheck(EXPERTS, "planted", precision)(CPU)
    assert (result.outcome, result.seconds) == ("wrong", None)
    assert result.message.startswith(message)


def test_a_kernel_that_is_correct_only_once_is_wrong(monkeypatch):
    factors = iter([1.0])
    monkeypatch.setitem(BACKENDS, "planted", lambda *args: fused(*args) * next(factors, 1.1))
    assert KernelCheck(EXPERTS, "planted", "fp32")(CPU).outcome == "wrong"


def test_a_slower_kernel_is_timed_as_slower(monkeypatch):
    monkeypatch.setitem(BACKENDS, "planted", lambda *args: time.sleep(0.3) or fused(*args))
    fast, slow = (KernelCheck(EXPERTS, name, "fp32")(CPU) for name in ("fused", "planted"))
    assert 0 < fast.seconds < 0.3 < slow.seconds


def test_a_case_is_halved_until_its_reference_fits(monkeypatch):
    reference, seen = ExpertsCase.reference, []

    def in_little_memory(case, *args):
        seen.append((case.tokens, case.local_experts))
        if case.tokens > 40:
            raise torch.OutOfMemoryError
        return reference(case, *args)

    monkeypatch.setattr(ExpertsCase, "reference", in_little_memory)
    case = ExpertsCase(160, 8, 8, local_experts=8, top_k=2, activation="relu")
    assert KernelCheck(case, "fused", "fp32")(CPU).passed
    assert seen == [(160, 8), (80, 4), (40, 2), (40, 2)]


@pytest.mark.slow
def test_a_worker_outlives_an_error_and_a_stop_signal_and_is_ended_after_a_hang():
    with Worker(Rank(), "cpu") as worker:
        failed = worker.run(KernelCheck(EXPERTS, "absent", "fp32"), 60)
        assert (failed.outcome, failed.message) == ("failed", "KeyError: 'absent'")
        process = worker._process
        process.send_signal(signal.SIGTERM)
        assert worker.run(str, 60) == "cpu"
        hung = worker.run(hang, 0.5)
        assert hung.outcome == "hung"
        assert process.poll() == -signal.SIGKILL


@pytest.mark.slow
def test_a_worker_imports_its_parents_meshmoe_and_a_users_target(monkeypatch):
    for folder in (Path("meshmoe"), Path("other/meshmoe")):
        folder.mkdir(parents=True)
        (folder / "__init__.py").write_text("raise ImportError('another copy of meshmoe')")
    monkeypatch.setenv("PYTHONPATH", str(Path("other").absolute()))
    Path("mine.py").write_text("import meshmoe\n\nclass MyRouter(meshmoe.Router): ...\n")
    with Worker(Rank(), "cpu") as worker:
        files = worker.run(imported_files, 120)
    assert files == (meshmoe.__file__, str(Path("mine.py").absolute()))
