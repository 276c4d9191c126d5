"""Each key of `fsdp_plan` has its documented effect on FSDP's collectives."""

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy

from meshmoe.trainer.engine.build import build
from tests.helpers import CPU, small_job
from tests.trainer.parallel.trace import before, only, split_at_backward

UNITS = ["", "layers.0", "layers.0.moe.experts", "layers.1", "layers.1.moe.experts"]


def test_apply_modules_chooses_the_units(trace):
    assert only(split_at_backward(trace())[0], "gather") == UNITS
    forward, _ = split_at_backward(trace("fsdp_plan.apply_modules=[layers.1.attention]"))
    assert only(forward, "gather") == ["", UNITS[2], "layers.1.attention", UNITS[4]]


def test_a_single_rank_uses_fsdp_only_if_its_plan_needs_it(trace):
    assert only(trace(size=1), "gather") == []
    assert only(trace("fsdp_plan.param_dtype=bf16", size=1), "gather") == UNITS


def test_unsharded_unreplicated_experts_are_not_an_fsdp_unit(trace):
    assert only(split_at_backward(trace("parallel=ep2_fsdp"))[0], "gather") == [
        "",
        "layers.0",
        "layers.1",
    ]


def test_reshard_after_forward(trace):
    assert sorted(only(split_at_backward(trace())[1], "gather")) == UNITS[1:]
    assert (
        only(split_at_backward(trace("fsdp_plan.reshard_after_forward=false"))[1], "gather") == []
    )


@pytest.mark.parametrize("count", [0, 1, 3])
def test_forward_prefetch(trace, count):
    events = trace(f"fsdp_plan.num_to_forward_prefetch={count}")
    assert only(before(events, "run", "embed"), "gather") == UNITS[: 1 + count]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_backward_prefetch(trace, count):
    _, backward = split_at_backward(trace(f"fsdp_plan.num_to_backward_prefetch={count}"))
    order = [UNITS[3], UNITS[4], UNITS[1], UNITS[2]]
    assert only(before(backward, "free", UNITS[4]), "gather") == order[: 2 + count]


def test_pregather_starts_before_the_tokens_are_counted(trace):
    for setting, early in (("false", []), ("true", UNITS[:2])):
        events = trace(f"fsdp_plan.pregather={setting}")
        assert only(before(events, "allreduce", torch.int64), "gather") == early
        assert only(split_at_backward(events)[0], "gather") == UNITS


def test_hook_modules_gather_and_free_the_units_inside_them(trace):
    plan = "fsdp_plan=sublayers fsdp_plan.num_to_forward_prefetch=0"
    inside = {"layers.0.attention", "layers.0.moe", "layers.0.moe.experts"}
    plain, hooked = trace(plan), trace(plan, "fsdp_plan.hook_modules=[layers.0]")
    assert not inside & set(only(before(plain, "run", "layers.0.attention_norm"), "gather"))
    assert inside <= set(only(before(hooked, "run", "layers.0.attention_norm"), "gather"))
    assert inside <= set(only(before(plain, "output", "layers.0.moe"), "free"))
    assert not inside & set(only(before(hooked, "output", "layers.0.moe"), "free"))
    assert inside <= set(only(before(hooked, "run", "layers.1"), "free"))


def test_dtypes(trace):
    def dtype(events, kind, name):
        return next(event[2] for event in events if event[:2] == (kind, name))

    bf16, fp32 = torch.bfloat16, torch.float32
    mixed = trace("precision=bf16")
    assert set(only(mixed, "allgather_base")) == {bf16}
    assert set(only(mixed, "reduce_scatter_base")) == {fp32}
    assert dtype(mixed, "output", "layers.0") == bf16

    events = trace("precision=bf16 fsdp_plan.param_dtype=fp32 fsdp_plan.reduce_dtype=bf16")
    assert set(only(events, "allgather_base")) == {fp32}
    assert set(only(events, "reduce_scatter_base")) == {bf16}

    for cast, expected in (("false", fp32), ("true", bf16)):
        events = trace(
            f"precision=bf16 fsdp_plan.output_dtype=fp32 fsdp_plan.cast_forward_inputs={cast}"
        )
        assert dtype(events, "output", "layers.0") == fp32
        assert dtype(events, "run", "layers.1.attention_norm") == expected


@pytest.mark.slow
def test_zero1_gathers_and_reduces_once_a_step(trace):
    for plan, gathers, reductions in (
        ("parallel.keep_weights_gathered=false", 9 * 3, 5 * 3),
        ("parallel=zero1", 5, 5),
        ("parallel=fsdp", 5, 5),  # memory allows
    ):
        events = trace(f"{plan} train.micro_batch_size=4")
        assert len(only(events, "allgather_base")) == gathers
        assert len(only(events, "reduce_scatter_base")) == reductions


def test_ddp_only_all_reduces(trace):
    events = trace("parallel=ddp train.micro_batch_size=4")
    assert not only(events, "allgather_base", "reduce_scatter_base")
    assert only(events, "allreduce").count(torch.float32) == len(UNITS)


@pytest.mark.parametrize("reentrant", ["false", "true"])
def test_recompute_reruns_the_chosen_modules_and_gathers_no_more(trace, reentrant):
    assert not only(trace(), "rerun")
    events = trace(
        f"recompute_plan.apply_modules=[layers.0] recompute_plan.use_reentrant={reentrant}"
    )
    assert {name.split(".")[1] for name in only(events, "rerun")} == {"0"}
    assert sorted(only(split_at_backward(events)[1], "gather")) == UNITS[1:]


def placement(job):
    model = build(job, CPU).stepper.model
    assert [shard.name for shard in model.shards] == list(model.stages[0].module.state_dict())
    groups = [
        unit._get_fsdp_state()._fsdp_param_group for unit in model.stages[0].units.by_name.values()
    ]
    return {
        "rows": {shard.name: len(shard.weight) for shard in model.shards},
        "offloaded": [isinstance(group.offload_policy, CPUOffloadPolicy) for group in groups],
        "backend": model.stages[0].module.layers["0"].moe.experts.backend.__name__,
    }


def test_what_a_rank_holds(ranks):
    plans = (
        "parallel.world_size=4 parallel=ep2_fsdp ep_plan.apply_efsdp_modules=[layers.0.moe] "
        "fsdp_plan.ignored_modules=[*.router] fsdp_plan.cpu_offload=true ep_plan.backend=reference"
    )
    held = ranks(4, placement, small_job(plans))[0]
    assert held["rows"]["layers.0.moe.experts.w_in"] == 12 // 4
    assert held["rows"]["layers.1.moe.experts.w_in"] == 12 // 2
    assert held["rows"]["layers.0.moe.router.weight"] == 12
    assert held["rows"]["embed.weight"] == 256 // 4
    assert held["offloaded"] == [True] * len(UNITS)
    assert held["backend"] == "reference"
