from dataclasses import replace

import pytest
import torch

from benchmarks import rows
from benchmarks.peer import qwen3_moe
from benchmarks.rows import Plan, Target
from meshmoe.models.decoder import Decoder
from meshmoe.trainer.errors import UserError
from tests.helpers import compose


@pytest.fixture(scope="module")
def bf16():
    return Plan(["device=cpu", "precision=bf16"])


@pytest.fixture(scope="module")
def fp32():
    return Plan(["device=cpu", "precision=fp32", "train.global_batch_size=4"])


@pytest.mark.parametrize(
    ("name", "experts", "target"),
    [("bench", (32, 256, 4), 1.8), ("wide", (8, 1024, 2), 1.2), ("many", (128, 256, 4), 1.4)],
)
def test_both_sides_have_the_rows_shape(bf16, name, experts, target):
    row = bf16.row(name)
    (overrides,) = {side.overrides for side in row.sides}
    model = compose(*overrides).model
    assert (model.moe.num_experts, model.expert_width, model.moe.top_k) == experts
    assert row.targets[0].must == target
    with torch.device("meta"):
        ours, theirs = Decoder(model), qwen3_moe(model, "grouped_mm")
    assert ours.count_parameters()[0] == theirs.num_parameters()
    assert theirs.config.num_experts_per_tok == model.moe.top_k


def test_in_fp32_every_speed_is_held_to_the_fp32_row_which_is_measured_once(bf16, fp32):
    assert fp32.row("many").targets == (Target("speed", 1.2, 1.5),)
    assert bf16.row("many").targets == (Target("speed", 1.4, 2.0),)
    assert (fp32.row("fp32").same_as, bf16.row("fp32").same_as) == ("bench", None)


@pytest.mark.parametrize("name", ["bench", "ep2", "wide", "fp32", "many", "hybrid"])
def test_the_verdict_is_against_a_peer_with_our_allocator(bf16, name):
    assert next(side for side in bf16.row(name).sides if side.baseline).our_allocator


def test_accumulation_is_derived_from_the_users_batch(fp32):
    sides = fp32.row("accumulate").sides
    trains = [compose(*side.overrides).train for side in sides]
    assert [(t.global_batch_size, t.micro_batch_size) for t in trains] == [(40, 4), (4, 4)]


def test_a_gpu_gets_larger_shapes_more_sides_and_no_targets(monkeypatch):
    job = replace(
        rows.make_job(["device=cpu", "parallel.world_size=1"]), device_type="cuda", precision="bf16"
    )
    monkeypatch.setattr(rows, "make_job", lambda overrides: job)
    monkeypatch.setattr(rows, "find_spec", lambda package: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    plan = Plan([])
    row = plan.row("bench")
    sides = {side.name: side for side in row.sides}
    assert not row.targets and compose(*sides["meshmoe"].overrides).model.hidden_size == 1024
    assert sides["transformers"].peer == "cast"
    assert "megablocks" in sides["MegaBlocks"].obstacle
    assert "triton" in sides["meshmoe, triton"].obstacle
    assert {side.obstacle for side in plan.row("ep2").sides} == {"needs a second GPU"}
    layer = compose(*plan.row("layer").sides[0].overrides)
    assert layer.train.global_batch_size * layer.train.seq_length == 24_576


def test_settings_that_only_our_side_would_follow_are_refused():
    with pytest.raises(UserError, match="shared experts, this router"):
        Plan(["model.moe.num_shared_experts=1", "router=balanced"])
