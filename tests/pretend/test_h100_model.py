"""The modelled step: its counts may fall, and may not rise."""

import json
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.h100_model import costs, inductor
from benchmarks.h100_model.triton_costs import TritonCosts
from meshmoe.models.kernels.norms import add_rms_norm
from meshmoe.models.kernels.triton.experts import triton_experts
from tests.helpers import shell
from tests.pretend import launches

MODEL = [sys.executable, "-m", "benchmarks.h100_model", "--json", "model.json"]


def test_the_counts_do_not_rise():
    done = shell(*MODEL)
    assert done.returncode == 0 and "modelled:" in done.stdout, done.stderr
    figures = json.loads(Path("model.json").read_text())
    assert figures["tflops"] >= 316 and figures["bytes"] <= 7.6e9
    assert figures["launches"] <= 116 and figures["host_syncs"] <= 768
    # If the model failed to recognise these, it would count them as free and look faster.
    assert costs.DISPATCH in done.stdout and figures["host_syncs"] > 0


def test_overlap_hides_all_but_a_steps_first_and_last_collectives():
    done = shell(*MODEL, "ep_plan.overlap_microbatches=true")
    assert done.returncode == 0, done.stderr
    assert 372 <= json.loads(Path("model.json").read_text())["tflops"] < 385


def test_fp8_is_charged_its_casts_and_half_its_gemms():
    done = shell(*MODEL, "model.fc_type=fp8")
    assert done.returncode == 0 and "_cast_kernel" in done.stdout, done.stderr
    figures = json.loads(Path("model.json").read_text())
    assert figures["tflops"] >= 366 and 7.6e9 < figures["bytes"] <= 12.5e9


def test_a_compiled_norm_is_charged_as_one_fused_launch():
    launched, rows = [], torch.ones(512, 256, device="cuda", requires_grad=True)
    norm = inductor.charged(add_rms_norm, lambda _, launch: launched.append(launch))
    outputs = norm(rows, rows + 1, torch.ones(256, device="cuda", requires_grad=True), 1e-6)
    (forward,) = launched  # it reads two tensors, and writes their sum and its norm
    assert forward.bytes == pytest.approx(4 * rows.nbytes, rel=0.01)
    torch.autograd.backward(outputs, outputs)
    assert sum(one.bytes for one in launched[1:]) >= 4 * rows.nbytes


def test_the_tuned_experts_are_charged_their_textbook_flops(monkeypatch):
    tokens, hidden, width, experts, top_k = 24, 32, 16, 4, 2
    charged, of_triton = [], TritonCosts(tokens * top_k)
    observer = lambda kernel, _, arguments: charged.append(of_triton.launch(kernel, arguments))  # noqa: E731
    monkeypatch.setattr(launches, "observers", [observer])
    shapes = (
        (tokens, hidden),
        (tokens, top_k),
        (experts, 2, width, hidden),
        (experts, hidden, width),
    )
    x, weights, *matrices = (torch.ones(s, device="cuda", requires_grad=True) for s in shapes)
    ids = torch.arange(tokens * top_k, device="cuda").view(tokens, top_k) % experts
    triton_experts(x, ids, weights, None, *matrices, "silu").sum().backward()
    assert sum(one.flops for one in charged) == 6 * tokens * top_k * 3 * hidden * width
    # Each combine reads a row for each pair, and writes one for each token.
    moved = sum(one.bytes for one in charged if one.kind == costs.MEMORY_BOUND)
    assert moved == pytest.approx(2 * 4 * hidden * tokens * (top_k + 1), rel=0.25)
