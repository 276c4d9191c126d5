"""The metrics and warnings about expert load."""

import math

import pytest
import torch

from meshmoe.trainer.metrics.load import CollapseWatch, Load, heatmap
from tests.helpers import column, small_run

EVEN, COLLAPSED = [100] * 4, [200, 199, 1, 0]


def test_each_moe_layers_load_is_logged():
    row = small_run("model.num_layers=3 model.moe.first_dense_layers=1 model.init_std=1e-4")[0]
    load = row["expert_load"]
    assert [sum(counts) for counts in load] == [24 * 16 * 2] * 2
    for layer, counts in zip((1, 2), load, strict=True):
        assert row[f"expert_imbalance/layer_{layer}"] == max(counts) / 64
        assert row[f"dead_experts/layer_{layer}"] == counts.count(0)
        assert row[f"router_entropy/layer_{layer}"] == pytest.approx(math.log(12), abs=1e-4)
    assert row["expert_imbalance"] == max(map(max, load)) / 64
    assert row["dropped_fraction"] == 0


def test_dropped_fraction_says_how_many(capsys):
    row = small_run("model.moe.capacity_factor=1.25")[0]
    over = sum(max(0, count - 80) for counts in row["expert_load"] for count in counts)
    assert row["dropped_fraction"] == pytest.approx(over / (2 * 24 * 16 * 2)) != 0
    assert "the layout and the micro-batch size change what is learnt" in capsys.readouterr().out


def test_forced_balance_is_labelled(capsys):
    rows = small_run("router=balanced eval.every=1")
    assert column(rows, "forced_balance") == [True] * 3
    assert column(rows, "expert_imbalance") == column(rows, "eval_expert_imbalance") == [1] * 3
    assert capsys.readouterr().out.count("FORCED BALANCE") == 1 + 3


def test_a_dense_model_has_no_load(capsys):
    dense = "model.moe.num_experts=0 eval.every=1 fsdp_plan=sublayers"
    first, *_, last = small_run(dense, "router=sigmoid schedule.warmup_steps=4")
    printed = capsys.readouterr().out
    assert "keys of model.moe do nothing: router\n" in printed
    assert "want 4 steps, and the run has 3" in printed
    assert (last["expert_imbalance"], last["balance_loss"]) == (None, 0)
    assert last["loss"] < first["loss"]


@pytest.mark.slow
def test_a_run_that_collapses_is_warned_once(capsys):
    unbalanced = "model.moe.top_k=1 model.moe.balance_loss_weight=0 model.moe.z_loss_weight=0"
    small_run(unbalanced, "optimizer.lr=0.3 schedule=constant train.steps=80")
    assert capsys.readouterr().out.count("routing has collapsed") == 1


def test_a_collapse_must_last():
    watch = CollapseWatch()
    history = [COLLAPSED] * 39 + [EVEN] + [COLLAPSED] * 50
    said = [watch.check(Load([3, 5], torch.tensor([EVEN, row]))) for row in history]
    assert [step for step, warning in enumerate(said) if warning] == [79]
    assert "in layer 5:" in said[79]


def test_heatmap():
    image = heatmap([[0, 0, 0, 8], EVEN])
    assert image.shape == (2 * 32, 4 * 32, 3)
    idle, busy, even = image[0, 0], image[0, -1], image[-1, 0]
    assert idle[2] > idle[0] and busy[0] > busy[2] and min(even) > 240
