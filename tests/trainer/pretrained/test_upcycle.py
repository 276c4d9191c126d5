"""Upcycling a dense model to a MoE, and freezing weights."""

from pathlib import Path

import pytest
import torch

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.verify.compare import compare
from tests.helpers import CPU, SMALL, small_job
from tests.trainer.checkpoint.helpers import step_folder, tensors
from tests.trainer.parallel.helpers import (
    ACCUMULATE,
    EP,
    REENTRANT,
    RICH_LAYER,
    assert_matches_reference,
)
from tests.trainer.pretrained.helpers import (
    UNCHANGED,
    config_of,
    exported,
    job_for,
    load,
    save,
    some_tokens,
    trained,
)

UPCYCLE = "model.upcycle=true model.moe.num_experts=6"
FINE_GRAINED = "model.moe.ffn_hidden_size=8 model.moe.top_k=3"


@pytest.mark.parametrize(
    ("case", "overrides", "family"),
    [("qwen3", "", "qwen3_moe"), ("qwen2", FINE_GRAINED, "qwen2_moe")],
)
def test_an_upcycled_model_starts_as_the_dense_one(case, overrides, family):
    dense = load(save(case))
    trained("run", "model=pretrained model.path=source", UPCYCLE, overrides, UNCHANGED)
    assert config_of(exported("run"))["model_type"] == family
    ours, theirs = (model(some_tokens()).logits for model in (load("out"), dense))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert "routers are new" in Path("run/train.log").read_text()


def test_fine_grained_experts_start_the_same_in_any_layout(ranks):
    layout = f"parallel.world_size=4 parallel=etp2_fsdp {EP}=2"
    report = ranks(4, compare, job_for(save("llama"), UPCYCLE, FINE_GRAINED, layout), CPU)[0]
    assert report.passed, "\n".join(report.lines())


@pytest.mark.slow
def test_a_dense_checkpoint_of_ours_upcycles_and_then_resumes():
    trained("dense", *SMALL, "model.moe.num_experts=0")
    before = trained("again", "checkpoint.init_from=dense", UNCHANGED)[0]["loss"]
    settings = "checkpoint.init_from=dense", UPCYCLE, "model.moe.num_shared_experts=1"
    assert trained("moe", *settings)[0]["loss"] == pytest.approx(before, abs=1e-5)
    assert len(trained("moe", *settings, "train.steps=4")) == 4
    experts = tensors(step_folder("moe", 4))["model/layers.0.moe.experts.w_in"]
    assert len(experts.flatten(1).unique(dim=0)) == 6


@pytest.mark.parametrize(
    ("case", "overrides", "message"),
    [
        ("llama", "model.upcycle=true", "needs model.moe.num_experts"),
        (
            "llama",
            f"{UPCYCLE} model.moe.ffn_hidden_size=7",
            "does not divide the dense layers' width, 24",
        ),
        ("llama", f"{UPCYCLE} model.moe.ffn_hidden_size=6", "must be a multiple of 4"),
        ("mixtral", UPCYCLE, "this one has experts"),
    ],
)
def test_what_cannot_be_upcycled_is_refused(case, overrides, message):
    with pytest.raises(UserError, match=message):
        job_for(save(case), overrides)


def test_frozen_weights_stay_fixed_have_no_optimizer_state_and_can_be_unfrozen():
    settings = *SMALL, "router=sigmoid_bias checkpoint.every=1 checkpoint.keep=null"
    trained("run", *settings, "train.freeze=[*,!layers.1.moe.experts]")
    trained("unfrozen", *settings, "train.steps=4 checkpoint.resume_from=run")
    first, frozen = (tensors(step_folder("run", step)) for step in (1, 3))
    unfrozen = tensors(step_folder("unfrozen", 4))
    moved = [name for name in first if not torch.equal(first[name], frozen[name])]
    assert all("layers.1.moe.experts" in name for name in moved) and len(moved) == 2 * 3
    assert len([name for name in frozen if name.startswith("optimizer/")]) == 2 * 2
    assert not any(torch.equal(frozen[name], unfrozen[name]) for name in frozen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        (4, f"{EP}=2 {ACCUMULATE} {RICH_LAYER} train.freeze=[embed,layers.0,*.w_in,head,*.k_proj]"),
        (2, f"recompute_plan=full {REENTRANT} train.freeze=[*,!layers.1.moe.router]"),
        (
            4,
            f"parallel=pp2_fsdp parallel.pipeline_schedule=zero_bubble {ACCUMULATE} "
            "model.tie_embeddings=true train.freeze=[embed,layers.0,*.experts]",
        ),
    ],
)
def test_a_partly_frozen_model_learns_what_one_process_learns(ranks, size, overrides):
    assert_matches_reference(ranks, size, overrides)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [("*", "every weight"), ("!head", "no weight"), ("router", "matches no")],
)
def test_a_freeze_of_everything_or_nothing_is_refused(patterns, message):
    with pytest.raises(UserError, match=message):
        small_job(f"train.freeze=[{patterns}]")
