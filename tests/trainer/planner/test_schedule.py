"""Our schedules against torch's, and the bubble's formulas against a simulation."""

from types import SimpleNamespace

import pytest
from torch.distributed import pipelining

from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.parallel.pipeline.schedules import compute_order, turns
from meshmoe.trainer.planner.cost.schedule import (
    Seconds,
    bubble_of_even_stages,
    moments,
    possible_peaks,
    simulated_bubble,
)

STAGES_PER_RANK = {
    "interleaved_1f1b": (2, 3),
    "zero_bubble": (1, 2),
    "zbv": (2,),
    "dualpipev": (2,),
}
TORCHS = {
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipev": pipelining.ScheduleDualPipeV,
}
LETTERS = {"FORWARD": "F", "BACKWARD_INPUT": "B", "BACKWARD_WEIGHT": "W"}


def torchs_schedule(plan, count):
    stages = [
        SimpleNamespace(
            stage_index=n,
            num_stages=len(plan.layer_counts),
            group_size=plan.ranks,
            group_rank=0,
            submod=None,
        )
        for n in plan.held_by(0)
    ]
    return TORCHS[plan.schedule](stages, count, loss_fn=print).pipeline_order


def torchs_orders(plan, count):
    orders = torchs_schedule(plan, count)
    for rank in range(plan.ranks):
        local, order = list(plan.held_by(rank)), []
        for action in filter(None, orders[rank]):
            for one in action.sub_actions or [action]:
                letter = one.computation_type.name
                kinds = LETTERS.get(letter) or "B" + "W" * plan.splits_backward
                order += [(kind, local.index(one.stage_index)) for kind in kinds]
        yield order


@pytest.mark.parametrize("schedule", STAGES_PER_RANK)
def test_the_orders_are_torchs(schedule):
    for ranks in (2, 3, 4):
        for local in STAGES_PER_RANK[schedule]:
            plan = Stages(schedule, ranks, (1,) * ranks * local)
            for count in filter(plan.takes, range(1, 4 * ranks + 1)):
                ours = [list(compute_order(plan, count, rank)) for rank in range(ranks)]
                assert ours == list(torchs_orders(plan, count)), (ranks, local, count)


def most_held(some):
    return max(sum(one.forwards) - sum(one.finished) for one in some)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", *STAGES_PER_RANK])
def test_a_shortened_step_is_as_full_as_the_entire_step(schedule):
    plan = Stages(schedule, 4, (1,) * 4 * STAGES_PER_RANK.get(schedule, [1])[-1])
    for rank in range(4):
        assert most_held(possible_peaks(plan, 40, rank)) == most_held(moments(plan, 40, rank))
    if schedule in ("gpipe", "1f1b"):
        assert most_held(moments(plan, 40, 1)) == (40 if schedule == "gpipe" else 3)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", *STAGES_PER_RANK])
@pytest.mark.parametrize(
    "rank", [Seconds(1, 1.2, 0.8), Seconds(1, 2.3, 0.6)], ids=["plain", "recompute"]
)
def test_even_stages_have_the_formulas_bubble(schedule, rank):
    local = STAGES_PER_RANK.get(schedule, [1])[-1]
    for ranks in (2, 4, 8):
        plan = Stages(schedule, ranks, (1,) * ranks * local)
        by_stage = [Seconds(*(one / local for one in rank))] * ranks * local
        for count in filter(plan.takes, (ranks, 2 * ranks, 16 * ranks)):
            assert bubble_of_even_stages(plan, count, rank) == pytest.approx(
                simulated_bubble(plan, count, by_stage)
            )


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_stage_waits_only_for_the_quick_one(slow):
    """GPipe's slow stage never stops, but for one pass of the other each way."""
    by_stage = [Seconds(1, 1, 1)] * 2
    by_stage[slow] = Seconds(5, 5, 5)
    assert simulated_bubble(Stages("gpipe", 2, (1, 1)), 6, by_stage) == 3


def test_dualpipev_pairs_the_passes_that_torch_does():
    plan = Stages("dualpipev", 4, (1,) * 8, overlaps=True)
    for rank, actions in torchs_schedule(plan, 16).items():
        theirs = sum(bool(action and action.sub_actions) for action in actions)
        assert theirs <= sum(len(turn) == 2 for turn in turns(plan, 16, rank)) <= theirs + 1


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved_1f1b", "zero_bubble"])
def test_pairs_add_no_bubble(schedule):
    plan = Stages(schedule, 4, (1,) * 4 * STAGES_PER_RANK.get(schedule, [1])[-1])
    by_stage = [Seconds(1, 1.2, 0.8)] * len(plan.layer_counts)
    paired = simulated_bubble(plan.overlapping(), 32, by_stage)
    assert paired == pytest.approx(simulated_bubble(plan, 32, by_stage))
